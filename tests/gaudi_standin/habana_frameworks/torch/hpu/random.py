from gaudi_standin.host_kernels import generator, initial_seed, manual_seed  # noqa: F401

manual_seed_all = manual_seed


def get_rng_state(device="hpu"):
    return generator.get_state()


def set_rng_state(new_state, device="hpu"):
    generator.set_state(new_state)
