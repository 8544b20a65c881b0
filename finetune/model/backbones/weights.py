"""Finds a backbone's weights in a file, and refuses weights that do not fit it.

A checkpoint can nest the weights under any keys, and wrappers such as DDP, torch.compile and a LightningModule put
prefixes before their names. So the tensors under every prefix of every entry are tried, and must fit as a whole.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from finetune.errors import InputError, first_line, join_names
from finetune.model.backbones.weights_file import Entry, StateDict, WeightsFile
from finetune.utils.console import note, warn

Pretrained = bool | WeightsFile  # True for the published weights, and False for random ones

# Wrappers around a part of a network, which leave their name in the middle of its parameters' names.
_INNER_WRAPPER = re.compile(r"(?<=\.)(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_CLASSIFIER_OR_LOSS_KEY = re.compile(
    r"(fc|heads?|head_dist|classifier|classif|last_linear|aux\w*|criterion|loss\w*)\.", re.IGNORECASE
)


class MismatchError(Exception):
    """Some tensors do not fit the backbone. Each argument is a line that says how."""


@dataclass(frozen=True)
class Match:
    """What a backbone takes from some tensors."""

    state: StateDict  # under the backbone's own names
    unused: list[str]


@dataclass(frozen=True, eq=False)
class Candidate:
    """The tensors of one entry whose names start with one prefix. In `state` they are without it."""

    entry: Entry
    prefix: str
    state: StateDict

    @property
    def selector(self) -> str:
        """The name that picks this candidate, after a `#` in `model.pretrained`."""
        return ".".join([*self.entry, self.prefix]).removesuffix(".")


def load_weights(module: nn.Module, file: WeightsFile, backbone_name: str, rename: Callable[[str], str] = str) -> None:
    """Load every one of the module's tensors from a file. `rename` updates a name that the file may have."""
    expected = module.state_dict()

    def match(state: StateDict) -> Match:
        given = {}
        for key, tensor in state.items():
            unwrapped = rename(_INNER_WRAPPER.sub("", key))
            is_renamed = key not in expected and unwrapped in expected and unwrapped not in state
            given[unwrapped if is_renamed else key] = tensor
        mismatches = _describe_mismatches(expected, given)
        if mismatches:
            raise MismatchError(*mismatches)
        used = {key: tensor for key, tensor in given.items() if key in expected}
        return Match(used, unused=[key for key in given if key not in expected])

    chosen = select_weights(module, file, backbone_name, match)
    module.load_state_dict(match(chosen.state).state, strict=False)


def select_weights(
    module: nn.Module, file: WeightsFile, backbone_name: str, match: Callable[[StateDict], Match]
) -> Candidate:
    """Return the file's weights for a backbone, and say which they are.

    Args:
        module: The backbone, of which only names and shapes are used.
        file: The file to search.
        backbone_name: Its name, for messages.
        match: Returns what the backbone takes from some tensors, or raises a `MismatchError`.
    """
    names = module.state_dict().keys()
    parameter_count = sum(parameter.numel() for parameter in module.parameters())
    candidates = _list_candidates(file)
    # The closest is tried even if it is too small, so that a refusal can say what it lacks.
    closest = max(candidates, key=lambda candidate: (len(names & candidate.state.keys()), len(candidate.state)))

    matches = {}
    mismatches = {}
    for candidate in candidates:
        value_count = sum(tensor.numel() for tensor in candidate.state.values())
        if value_count < parameter_count and candidate is not closest:
            continue
        try:
            matches[candidate] = match(candidate.state)
        except MismatchError as error:
            mismatches[candidate] = error.args
    if not matches:
        headline = f"model.pretrained: these weights are not for {backbone_name}. Check model.backbone."
        place = [f"closest: {_describe_place(closest)}"] if closest.selector else []
        raise InputError("\n  ".join([headline, *place, *mismatches[closest]]))

    chosen = _choose(matches, file, backbone_name)
    _report(chosen, matches[chosen], file)
    return chosen


def _list_candidates(file: WeightsFile) -> list[Candidate]:
    """List the tensors under every prefix of every entry, or those of them that the file's selector picks."""
    candidates = []
    for entry, state in file.entries.items():
        by_prefix: dict[str, StateDict] = defaultdict(dict)
        for key, tensor in state.items():
            by_prefix[""][key] = tensor
            for dot in re.finditer(r"\.", key):
                prefix = key[: dot.end()]
                by_prefix[prefix][key.removeprefix(prefix)] = tensor
        candidates += [Candidate(entry, prefix, tensors) for prefix, tensors in by_prefix.items()]
    if not file.selector:
        return candidates

    wanted = f".{file.selector}."
    from_start = [candidate for candidate in candidates if f".{candidate.selector}.".startswith(wanted)]
    anywhere = [candidate for candidate in candidates if wanted in f".{candidate.selector}."]
    if not anywhere:
        known = dict.fromkeys(candidate.selector for candidate in candidates if candidate.selector)
        raise InputError(
            f"model.pretrained: {file.path} has no entry or prefix {file.selector!r}. It has {join_names(known)}."
        )
    return from_start or anywhere


def _choose(matches: dict[Candidate, Match], file: WeightsFile, backbone_name: str) -> Candidate:
    """Choose among the candidates that fit. If their values differ, only the file's main entry can settle it."""
    distinct: list[Candidate] = []
    for candidate, match in matches.items():
        if not any(_have_same_values(match.state, matches[other].state) for other in distinct):
            distinct.append(candidate)
    if len(distinct) == 1:
        return distinct[0]

    in_main_entry = [candidate for candidate in matches if candidate.entry == file.main_entry]
    preferred = [candidate for candidate in in_main_entry if not candidate.prefix] or in_main_entry
    is_settled = preferred and all(
        _have_same_values(matches[preferred[0]].state, matches[candidate].state) for candidate in preferred
    )
    if not is_settled:
        selectors = [candidate.selector for candidate in distinct]
        raise InputError(
            f"model.pretrained: {file.path} holds {len(distinct)} different sets of weights that fit {backbone_name}: "
            f"{join_names(selectors)}.\n"
            f"Name one after the file, as in {file.path}#{selectors[-1]}"
        )
    chosen = preferred[0]
    others = [
        other.selector for other in distinct if not _have_same_values(matches[other].state, matches[chosen].state)
    ]
    warn(
        f"model.pretrained: other weights in the file also fit, and are not used: {join_names(others)}. "
        f"To use them, give {file.path}#{others[0]}"
    )
    return chosen


def _have_same_values(one: StateDict, other: StateDict) -> bool:
    """Return whether two state dicts have the same names and values."""
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def _describe_place(candidate: Candidate) -> str:
    """Say where in its file a candidate is."""
    entry = f"entry {'.'.join(candidate.entry)!r}" if candidate.entry else "top level"
    prefix = f"prefix {candidate.prefix!r}" if candidate.prefix else "no prefix"
    return f"{entry}, {prefix}"


def _report(chosen: Candidate, match: Match, file: WeightsFile) -> None:
    """Say which tensors are loaded, and which others of their entry are left out."""
    left_out = [chosen.prefix + key for key in sorted(match.unused)]
    left_out += [key for key in file.entries[chosen.entry] if not key.startswith(chosen.prefix)]
    message = f"model.pretrained: loaded {len(match.state):,} tensors from {file.path} ({_describe_place(chosen)})."
    if left_out:
        message += f" Left out: {join_names(left_out)}."
    note(message)


def _describe_mismatches(expected: StateDict, given: StateDict) -> list[str]:
    """Return one line for each way in which the given tensors differ from the expected ones."""
    missing = []
    misshapen = []
    for key, tensor in expected.items():
        if key in given:
            if given[key].shape != tensor.shape:
                misshapen.append(key)
        elif not key.endswith("num_batches_tracked"):
            missing.append(key)
    unexpected = [key for key in given if key not in expected and not _CLASSIFIER_OR_LOSS_KEY.match(key)]

    lines = []
    if missing:
        lines.append(f"missing: {join_names(missing, 3)}")
    if misshapen:
        lines.append(f"of another shape: {join_names(misshapen, 3)}")
    if unexpected:
        lines.append(f"left over: {join_names(unexpected, 3)}")
    return lines


def explain_download_error(backbone_name: str, error: Exception) -> InputError:
    """Turn a library's failure to fetch weights into an error that says what to do."""
    for cause in (error, error.__cause__):
        if isinstance(cause, PermissionError):
            return InputError(
                f"model.backbone: the weights of {backbone_name} cannot be stored in {cause.filename}: "
                f"{cause.strerror}.\n"
                "Set XDG_CACHE_HOME or HF_HOME to a folder of your own. In Docker, give each user a cache volume."
            )
    return InputError(
        f"model.backbone: could not get the weights of {backbone_name} ({first_line(error)}).\n"
        "Check the name and the connection, or fetch them elsewhere and set model.pretrained to the file."
    )
