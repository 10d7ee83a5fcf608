"""What a push sends, as tables."""

from dataclasses import replace

import pytest

from ipubuild.core.store.blob import digest_of, inline_blob
from ipubuild.core.store.records import Record, canonical, key_of
from ipubuild.core.store.remote.choice import Checkout, Present, choose, is_offered
from ipubuild.core.store.remote.envelope import slot, verdict_slot

KEY = key_of({})
RESULT = Record(KEY, {}, inline_blob(b"ours"), "t/s", 5, 0, 0, checkout="here")
OTHER = replace(RESULT, outputs=inline_blob(b"theirs"))
LINKED = replace(RESULT, outputs={"o": inline_blob(b"/etc", "link")})
PLAIN = {"option token": '"kept in the key of an earlier release"'}
ME, US, THEM = "me", ("me", "them"), ("them",)
SLOTS = {"common": slot(KEY), "own": slot(KEY, ME), "pass": verdict_slot(KEY, True)}


@pytest.mark.parametrize(
    "record, current, unshared, offered",
    [
        (RESULT, {KEY: True}, [], True),
        (RESULT, {KEY: False}, ["t/s"], False),
        (replace(RESULT, shared=False), {KEY: True}, [], True),
        (replace(RESULT, checkout="there"), {KEY: True}, [], True),
        (replace(RESULT, checkout="there"), {}, [], False),
        (replace(RESULT, checkout=""), {}, [], False),
        (RESULT, {}, [], True),
        (RESULT, {}, ["t/s"], False),
        (replace(RESULT, shared=False), {}, [], False),
        (LINKED, {KEY: True}, [], False),
        (replace(RESULT, secret="TOKEN"), {KEY: True}, [], False),
        (replace(RESULT, key=digest_of(canonical(PLAIN)), manifest=PLAIN), {}, [], False),
    ],
)
def test_which_results_are_offered(record, current, unshared, offered):
    assert is_offered(record, Checkout("here", current, unshared)) == offered


def check(ours, present, signer, trusted, outcome, slots):
    choice = choose(ours, present, signer, trusted)
    assert (choice.outcome, sorted(choice.slots)) == (outcome, sorted(map(SLOTS.get, slots.split())))


@pytest.mark.parametrize(
    "present, signer, trusted, outcome, slots",
    [
        (Present(), "", (), "sent", "common"),
        (Present(), ME, US, "sent", "own common"),
        (Present([], "unsigned"), ME, US, "sent", "own"),
        (Present([], "signed"), "", US, "already there", ""),
        (Present([RESULT], "unsigned"), "", (), "already there", ""),
        (Present([RESULT], "unsigned"), ME, (), "sent", "own common"),
        (Present([RESULT], "signed"), ME, (), "already there", ""),
        (Present([RESULT], "unsigned"), ME, US, "already there", ""),
        (Present([RESULT], "signed", lacks_bytes=True), ME, US, "already there", ""),
        (Present([OTHER], "unsigned"), "", (), "different", ""),
        (Present([OTHER], "signed"), ME, US, "different", ""),
        (Present([OTHER], "signed", lacks_bytes=True), ME, US, "sent", "own common"),
        (Present([OTHER], "signed", lacks_bytes=True), ME, THEM, "different", ""),
    ],
)
def test_where_a_result_is_written(present, signer, trusted, outcome, slots):
    check(RESULT, present, signer, trusted, outcome, slots)


@pytest.mark.parametrize(
    "theirs, signer, trusted, outcome, slots",
    [
        ({}, "", (), "sent", "pass common"),
        ({4: False}, "", (), "sent", "pass common"),
        ({4: True}, "", (), "sent", "pass common"),
        ({4: False}, ME, US, "sent", "pass own common"),
        ({4: False}, ME, THEM, "different", ""),
        ({5: True}, "", (), "already there", ""),
        ({5: True}, ME, (), "sent", "pass own common"),
        ({6: True}, ME, (), "already there", ""),
        ({6: False}, ME, (), "superseded", "pass"),
        ({3: False}, ME, (), "superseded", "pass"),
        ({6: False, 4: True}, ME, US, "superseded", "pass"),
        ({4: False, 6: True}, ME, US, "sent", "pass own common"),
    ],
)
def test_where_a_pass_that_was_made_at_5_and_knew_of_a_failure_at_4_is_written(
    theirs, signer, trusted, outcome, slots
):
    known = {True: (4,), False: ()} if False not in theirs.values() else {True: (), False: ()}
    believed = [
        replace(OTHER, created=created, passed=passed, failures=known[passed])
        for created, passed in theirs.items()
    ]
    present = Present(believed, "unsigned" if theirs else "free")
    check(replace(RESULT, passed=True, failures=(4,)), present, signer, trusted, outcome, slots)
