from gaudi_standin.normalization import FusedRMSNorm  # noqa: F401
