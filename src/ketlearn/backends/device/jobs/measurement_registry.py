"""Which measurement a call stands for: a repeat is a new one, and a retry is the one that was interrupted."""

import copy
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from ketlearn.backends.device.jobs.journal import JobRecord, Journal, V1Alias
from ketlearn.backends.device.jobs.journal_migration import V1Lookup
from ketlearn.backends.device.jobs.keys import Call, CallIdentity, hash_json, identify_call
from ketlearn.seeds import check_random_state


class MeasurementKey(NamedTuple):
    """The identifiers of one `Device.measure` call. Each repetition of the same circuits has another `call` key."""

    call: str
    """The key under which the journal holds its jobs."""
    seed: str
    """What seeds a local simulator. It is the same with and without a journal."""
    family: str
    """The key that all calls share which are equal within rounding."""
    identity: CallIdentity
    integer_seed: int | None
    """The device's `random_state`, if it is an integer. A retry under another one is a new measurement."""
    operation_name: str
    is_v1: bool
    """Whether `call` is a key of journal version 1."""
    v1_alias: V1Alias | None
    """For a seeded call of version 1, what the journal must store to find it within rounding."""


def _draw_seed(random_state: Any) -> int | None:
    """Return an integer drawn from `random_state`, or None if it is None. A generator is advanced."""
    return None if random_state is None else int(check_random_state(random_state).randint(2**31))


def _find_family(journal: Journal, identity: CallIdentity) -> str:
    """Return the key that `journal` gives to measurements equal to `identity` within rounding, or a new key if none."""
    return journal.find_family(identity.structure, identity.fingerprint) or identity.compute_family_key()


def contains_0_1_call(journal: Journal, call: Call, v1_call: Call, random_state: Any) -> bool:
    """Return whether `journal` has device jobs that ketlearn 0.1 recorded for the `Device.measure` call `call`, whose
    format 1 form is `v1_call`. `random_state` is not advanced.
    """
    generator = None if random_state is None else copy.deepcopy(check_random_state(random_state))
    lookup = V1Lookup(journal, v1_call, _find_family(journal, identify_call(call)))
    return lookup.find_0_1_call(_draw_seed(generator)) is not None


def store_key(journal: Journal, key: MeasurementKey, is_seeded: bool) -> None:
    """Write the fingerprint and any format 1 alias of the measurement `key` to `journal`, so that a later process can
    find its device jobs. Unless `is_seeded`, also record that this process awaits the results.
    """
    journal.add_family(key.family, key.identity.structure, key.identity.fingerprint)
    if key.v1_alias is not None:
        journal.add_v1_alias(key.v1_alias)
    if not is_seeded:
        journal.claim_call(key.call, key.family)


class MeasurementRegistry:
    """The measurements that a Device and its clones have requested.

    Repeats are numbered, so a seeded program finds each of them again when it is rerun. After an interruption the
    user may restart from the operation that failed or from an earlier one, so the keys of both are queued for reuse.
    """

    def __init__(self) -> None:
        self._repeat_counts: Counter[Hashable] = Counter()
        self._allocated: dict[str, MeasurementKey] = {}
        self._interrupted: dict[Hashable, list[MeasurementKey]] = defaultdict(list)
        self._completed_before_interruption: dict[Hashable, list[MeasurementKey]] = defaultdict(list)
        self._resumed_calls: set[str] = set()

    def copy_for_dry_run(self) -> MeasurementRegistry:
        """Return an independent copy, in which a dry run can allocate job journal keys without affecting
        the real run.
        """
        forked = MeasurementRegistry()
        forked._repeat_counts, forked._allocated = self._repeat_counts.copy(), dict(self._allocated)
        forked._interrupted = copy.deepcopy(self._interrupted)
        forked._completed_before_interruption = copy.deepcopy(self._completed_before_interruption)
        return forked

    def allocate_key(
        self,
        call: Call,
        v1_call: Call | None,
        random_state: Any,
        operation_name: str,
        journal: Journal,
        is_complete: Callable[[Sequence[JobRecord]], bool],
    ) -> MeasurementKey:
        """Return the journal key for the next run of `call`, which describes one `Device.measure` call.

        Reuse the key of an equal call that was interrupted, or that finished before an interruption under the same
        `operation_name`. Otherwise derive a key from `random_state` and the repeat count or, without a seed, resume an
        interrupted call in `journal` or draw a random key. For a migrated `journal`, `v1_call` is the same call as
        version 1 built it. `is_complete` tests whether some jobs hold all of the call's results.
        """
        identity, seed = identify_call(call), _draw_seed(random_state)
        family = _find_family(journal, identity)
        integer_seed = int(random_state) if isinstance(random_state, Integral) else None
        completed = self._completed_before_interruption.get((family, integer_seed, operation_name))
        if interrupted := self._interrupted.get((family, integer_seed)):
            key = interrupted.pop(0)
            self._resumed_calls.add(key.call)
        elif completed and journal.path is not None:
            key = completed.pop(0)
        else:
            key = MeasurementKey("", "", family, identity, integer_seed, operation_name, is_v1=False, v1_alias=None)
            v1_lookup = None if v1_call is None else V1Lookup(journal, v1_call, family)
            if seed is None:
                v1_keys = v1_lookup.list_unseeded_calls(is_complete) if v1_lookup else []
                key = self._assign_unseeded_call(key, journal, v1_keys)
            else:
                key = self._assign_seeded_call(key, seed, journal, v1_lookup)
        self._allocated[key.call] = key
        return key

    def _count_repeat(self, name: str, seed: int) -> int:
        """Return how many times the measurement with the key `name` was requested with `seed` before, and increment
        that count.
        """
        self._repeat_counts[name, seed] += 1
        return self._repeat_counts[name, seed] - 1

    def _assign_seeded_call(
        self, key: MeasurementKey, seed: int, journal: Journal, v1_lookup: V1Lookup | None
    ) -> MeasurementKey:
        """Return `key` with the job journal key and the simulator seed for the next repetition of its circuits under
        `seed`.

        If `journal` has no device job under that journal key, and `v1_lookup` finds the measurement under a key of
        journal format 1, the result has the format 1 key instead.
        """
        repeat, seed_key = self._count_repeat(key.family, seed), key.identity.seed_key
        simulator_seed = hash_json(seed_key, seed, self._count_repeat(seed_key, seed))
        key = key._replace(call=hash_json(key.family, seed, repeat), seed=simulator_seed)
        if v1_lookup is None or journal.get_jobs(key.call):
            return key
        if v1_key := v1_lookup.find_0_1_call(seed):
            return key._replace(call=v1_key, is_v1=True, v1_alias=V1Alias(v1_key, key.family, seed, None))
        if v1_key := v1_lookup.find_0_2_call(seed, repeat):
            return key._replace(call=v1_key, is_v1=True, v1_alias=V1Alias(v1_key, key.family, seed, repeat))
        return key

    def _assign_unseeded_call(self, key: MeasurementKey, journal: Journal, v1_keys: list[str]) -> MeasurementKey:
        """Return `key` with its `call` and `seed` set to the key of an interrupted measurement, or to a random new key.

        The interrupted measurement is one of the same circuits, from `journal` or `v1_keys`, that is not already in
        use.
        """
        candidates = [*journal.list_interrupted_calls(key.family), *v1_keys]
        call = next((call for call in candidates if call not in self._allocated), uuid.uuid4().hex)
        return key._replace(call=call, seed=call, is_v1=call in v1_keys)

    def release_keys(self, keys: Sequence[MeasurementKey], has_returned: bool) -> None:
        """Record that the operation, such as a fit, that allocated the journal `keys` has ended.

        Unless `has_returned`, it was interrupted, so its keys and all earlier ones are queued for a retry to reuse.
        """
        if not has_returned:
            for key in reversed(keys):
                self._allocated.pop(key.call, None)
                self._interrupted[key.family, key.integer_seed].insert(0, key)
            self._completed_before_interruption.clear()
            for key in self._allocated.values():
                self._completed_before_interruption[key.family, key.integer_seed, key.operation_name].append(key)
        elif any(key.call in self._resumed_calls for key in keys):  # The retry has passed the interruption.
            self._completed_before_interruption.clear()
            self._resumed_calls.clear()
