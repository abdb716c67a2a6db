import enum

from gaudi_standin import dispatch, settings


class synDeviceType(enum.IntEnum):
    synDeviceGaudi = 2
    synDeviceGaudi2 = 4
    synDeviceGaudi3 = 5


def _get_device_type():
    return synDeviceType.synDeviceGaudi2 if settings.CARD == "GAUDI2" else synDeviceType.synDeviceGaudi3


def _is_fp16_supported():
    return True


def _set_scale_attributes(is_hw_aligned, scale_method):
    """Neural Compressor calls this under RUNTIME_SCALE_PATCHING, and checks the scale method only if it exists."""
    dispatch.scale_patching.is_on = True


def _set_is_dynamic_quantization(enabled):
    """Only tunes a card's graph compiler."""
