"""Starting or joining Ray, for the server's replicas and for sharded recording."""

import math
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from kenroute.errors import InputError, KenrouteError


def joins_a_cluster() -> bool:
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def require_ray() -> None:
    if find_spec("ray") is None:
        raise KenrouteError("ray is not installed; install kenroute's extra: pip install 'kenroute[ray]'")


@contextmanager
def ray_for(workers: int) -> Iterator[dict[str, float]]:
    """Join the cluster at RAY_ADDRESS, or else run one here for the block. Gives what each worker should reserve."""
    require_ray()
    each = {"num_cpus": _amount("KENROUTE_RAY_CPUS", 1), "num_gpus": _amount("KENROUTE_RAY_GPUS", 0)}
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        _set_defaults()
    import ray

    if ray.is_initialized():  # the caller's own, and theirs to stop
        yield each
        return
    try:
        if joins_a_cluster():
            ray.init(os.environ["RAY_ADDRESS"], logging_level="error")
        else:
            ray.init("local", include_dashboard=False, logging_level="error")
    except Exception as error:  # Ray raises the bare class when a node is slow to start
        raise KenrouteError(f"cannot start or join Ray ({error}); check RAY_ADDRESS and `ray status`") from error
    try:
        if not joins_a_cluster():  # a cluster may grow; here, a worker with no room would wait for ever
            for kind in ("CPU", "GPU"):
                needed, there = workers * each[f"num_{kind.lower()}s"], ray.cluster_resources().get(kind, 0)
                if needed > there:
                    raise InputError(
                        f"{workers} workers need {needed:g} {kind}s, and this machine has {there:g}; ask for fewer, "
                        f"lower KENROUTE_RAY_{kind}S, or set RAY_ADDRESS to a cluster"
                    )
        yield each
    finally:
        ray.shutdown()


def _set_defaults() -> None:
    """Each replica opens a port on every interface, which only Ray's token guards."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    if joins_a_cluster():
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        return
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps the other ports on loopback, on Linux too


def last_line(error: BaseException) -> str:
    """The cause in one of Ray's errors, which carry a worker's whole traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line.partition(": ")[2] for line in reversed(lines) if line.startswith("kenroute.")), lines[-1])


def _amount(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        if 0 <= (amount := float(text)) < math.inf and (amount < 1 or amount.is_integer()):
            return amount
    except ValueError:
        pass
    raise InputError(f"{variable} is {text!r}; give a whole number, or a fraction below 1")
