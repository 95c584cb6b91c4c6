"""Compares one architecture under attnc with its eager attention."""

import contextlib
import inspect
import math
import warnings
from functools import partial
from typing import NamedTuple

import torch
import transformers

import attnc
from attnc.transformers._own_attention import uses_interface

from . import inputs, tiny

# The error allowed, as a part of how much the result changes if every attention returns zeros.
TOLERANCE = 0.01
MOST_TILES = 64  # in one call, so that the simulator can run it

MATCHED, REFUSED, WRONG = "matched", "refused", "WRONG"
NO_ATTENTION, NOT_BUILT = "has no attention", "could not be built or run tiny"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


@contextlib.contextmanager
def standing_in(wrapper):
    real = transformers.AttentionInterface()["attnc"]
    transformers.AttentionInterface.register("attnc", lambda *args, **kwargs: wrapper(real, *args, **kwargs))
    try:
        yield
    finally:
        transformers.AttentionInterface.register("attnc", real)


def _in_fp16(device, attention, module, query, key, value, *args, **kwargs):
    """The model stays in FP32, so that all of the error is attention's, but gets the main kernels.

    It stays on the CPU too, where a guessed input that indexes out of range does not end the process.
    """

    def moved(argument):
        return argument.to(device) if isinstance(argument, torch.Tensor) else argument

    operands = (x.to(device, torch.float16) for x in (query, key, value))
    out, _ = attention(module, *operands, *map(moved, args), **{name: moved(x) for name, x in kwargs.items()})
    return out.to("cpu", torch.float32), None


class _TooLarge(Exception):
    pass


def _zeros(attention, module, query, key, value, *args, **kwargs):
    batch, heads, queries, _ = query.shape
    if batch * heads * math.ceil(queries / 128) * math.ceil(key.shape[2] / 128) > MOST_TILES:
        raise _TooLarge(f"its scores are still {[batch, heads, queries, key.shape[2]]}")
    return query.new_zeros(batch, queries, heads, value.shape[3]), None


def _each_token_alone(attention, module, query, key, value, *args, **kwargs):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    return (value * (query * key).mean(-1, keepdim=True).sigmoid()).transpose(1, 2).contiguous(), None


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _working_eager_model(kind):
    """Return a configuration, its model, inputs that this takes and its result, or raise the first fault."""
    failures = []
    for config in tiny.configurations(kind):
        try:
            model = tiny.build(kind, config, "eager")
            candidates = list(inputs.candidates(model))
        except Exception as error:
            failures.append(error)
            continue
        if not candidates:
            raise ValueError("its inputs are of no usual kind")
        for given in candidates:
            try:
                result = inputs.prefill(model, given)
                if result.isfinite().all():
                    return config, model, given, result
                failures.append(ValueError("its eager result is not finite"))
            except Exception as error:
                failures.append(error)
    raise failures[0]


def _cases(eager, model, given, prefilled):
    """Each way to run the model that works with eager attention, and the right result."""
    cases = {"prefill": (inputs.prefill, prefilled)}
    with contextlib.suppress(Exception):
        decode = partial(inputs.decode, cache=inputs.filled_cache(eager, given))
        cases["decode"] = decode, decode(eager, given)
    with contextlib.suppress(Exception), standing_in(_each_token_alone):
        # Convolutions and recurrences mix documents, whatever attention does.
        alone = inputs.one_by_one(model, given)
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        if takes_positions and (inputs.packed(model, given) - alone).norm() < 1e-4 * alone.norm():
            cases["packed"] = inputs.packed, inputs.one_by_one(eager, given)
    return cases


def _decided_by_loading(kind):
    """This needs neither weights nor inputs."""
    with contextlib.suppress(Exception):
        for config in tiny.configurations(kind):
            with contextlib.suppress(Exception), torch.device("meta"):
                try:
                    model = tiny.architecture(kind)._from_config(config(), attn_implementation="attnc")
                except attnc.Error as error:
                    return Outcome(REFUSED, str(error))
                has_attention = any(map(uses_interface, model.modules()))
                return None if has_attention else Outcome(NO_ATTENTION)


def compare_quietly(kind, device):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    return kind, compare(kind, device)


def compare(kind, device="cpu"):
    if outcome := _decided_by_loading(kind):
        return outcome
    try:
        config, eager, given, prefilled = _working_eager_model(kind)
    except Exception as error:
        return Outcome(NOT_BUILT, _brief(error))
    shares = {}
    try:
        model = tiny.build(kind, config, "attnc")
        for name, (run, right) in _cases(eager, model, given, prefilled).items():
            with standing_in(_zeros):
                effect = (run(model, given) - right).nan_to_num().norm()
            with standing_in(partial(_in_fp16, device)):
                error = (run(model, given) - right).norm()
            if effect > 1e-5 * right.norm():
                shares[name] = float(error / effect)
            elif not error <= 1e-5 * right.norm():
                return Outcome(WRONG, f"{name} differs, although attention does not matter to it")
    except _TooLarge as error:
        return Outcome(NOT_BUILT, str(error))
    except attnc.Error as error:
        return Outcome(REFUSED, str(error))
    except Exception as error:
        return Outcome(WRONG, _brief(error))
    if not shares:
        return Outcome(NOT_BUILT, "no attention of the interface's affects this configuration's result")
    detail = ", ".join(f"{name} {share:.2%}" for name, share in shares.items())
    return Outcome(MATCHED if all(share <= TOLERANCE for share in shares.values()) else WRONG, detail)
