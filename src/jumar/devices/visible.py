"""Shows a child process only some of this machine's devices. Imports no torch."""

from collections.abc import Mapping, Sequence

from jumar.devices import ascend_env

_VARIABLES = {"npu": ascend_env.VISIBLE, "cuda": "CUDA_VISIBLE_DEVICES"}


def narrowed(kind: str, devices: Sequence[int], environ: Mapping[str, str]) -> dict[str, str]:
    """`devices` count among those that `environ` shows."""
    if not (name := _VARIABLES.get(kind)):
        return {}
    shown = environ[name].split(",") if environ.get(name) else None
    return {name: ",".join(shown[index].strip() if shown else str(index) for index in devices)}
