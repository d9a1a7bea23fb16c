"""Ways from a checkpoint into a state, which must all end alike."""

import reshard


def directly(path, state, strict=True, **options):
    reshard.load(path, state, strict=strict, **options)


def converted(to):
    def load(path, state, strict=True, **options):
        reshard.convert(path, path.with_name("converted"), to=to, **options)
        reshard.load(path.with_name("converted"), state, strict=strict)

    return load
