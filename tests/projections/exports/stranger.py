"""A bundle verifier that follows docs/format.md and imports nothing from term-mcp.

It is the test that the page is enough. Any exception means that the bundle is rejected.
"""

import json
from base64 import b64decode, b64encode
from datetime import datetime, timedelta, timezone
from hashlib import sha256

from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

CLOSED = "succeeded failed cancelled timed_out blocked denied expired lost"
STEPS = {
    "intent.stated.v1": ("new cleared voided", "stated"),
    "plan.drafted.v1": ("stated", "drafted"),
    "policy.decided.v1": ("drafted", None),
    "approval.requested.v1": ("judged", "pending"),
    "approval.granted.v1": ("pending", "approved"),
    "approval.denied.v1": ("pending", "denied"),
    "approval.unanswered.v1": ("pending running paused", None),
    "approval.expired.v1": ("pending approved", "expired"),
    "approval.voided.v1": ("pending approved", "voided"),
    "plan.cancelled.v1": ("cleared pending approved", "cancelled"),
    "run.started.v1": ("cleared approved", "running"),
    "run.paused.v1": ("running", "paused"),
    "run.resumed.v1": ("paused", "running"),
    "run.cancel_requested.v1": ("running paused", "stopping"),
    "question.asked.v1": ("running paused", None),
    "question.answered.v1": ("running paused", None),
    "question.expired.v1": ("running paused", None),
    "input.given.v1": ("running paused", None),
    "run.finished.v1": ("running paused stopping", None),
    "run.lost.v1": ("running paused stopping", "lost"),
    "features.required.v1": (
        "drafted judged cleared pending approved running paused stopping",
        None,
    ),
    "plan.erased.v1": (CLOSED, None),
}
# The types that are annotations, and the features, that the page lists.
ANNOTATIONS = {"files.changed.v1", "connection.allowed.v1", "plan.previewed.v1"}
FEATURES = {"background", "grants", "hosts", "interactive", "undo"}
WORDS = {
    "mode": "inspect confirm trusted",
    "verdict": "run ask block",
    "kind": "read long project write network never",
    "risk": "low medium high blocked",
    "sandbox": "full partial none",
    "backend": "bubblewrap landlock seatbelt none",
    "status": "succeeded failed cancelled timed_out",
    "action": "decline cancel empty",
    "network_limit": "listed ask",
    "about": "connection input",
}
FIRST_TYPES = {
    f"{noun}.{verb}.v1"
    for noun, verbs in {
        "intent": "stated",
        "plan": "drafted cancelled erased",
        "policy": "decided",
        "approval": "requested granted denied unanswered expired voided",
        "run": "started paused resumed cancel_requested finished lost",
    }.items()
    for verb in verbs.split()
}
ENDS = {
    "approval.denied.v1": ("approval_denied", "Denied"),
    "plan.cancelled.v1": ("cancelled_before_start", "Cancelled before it started"),
    "approval.expired.v1": (
        "approval_expired",
        "The approval was not given, or not used, in time.",
    ),
    "run.lost.v1": (
        "run_lost",
        "The process that ran it ended before it could record the outcome.",
    ),
}


def require(condition, rule):
    if not condition:
        raise ValueError(rule)


def parse(text):
    def unique(pairs):
        require(len(dict(pairs)) == len(pairs), "no repeated key")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=unique)


def unbase(text):
    require(b64encode(b64decode(text)).decode() == text, "canonical base64")
    return b64decode(text)


def open_note(note, key):
    origin, key_id, public = key.split("+", 2)
    require(min(note.replace("\n", "")) >= " ", "no control character")
    text, signatures = note.rsplit("\n\n", 1)
    name, size, root = text.split("\n")
    ours = [
        unbase(line.split(" ")[2])[4:]
        for line in signatures.split("\n")[:-1]
        if line.startswith(f"— {origin} ") and unbase(line.split(" ")[2])[:4].hex() == key_id
    ]
    require(ours and name == origin, "signed by the key")
    for signature in ours:
        verifier = Ed25519PublicKey.from_public_bytes(unbase(public)[1:])
        verifier.verify(signature, f"{text}\n".encode())
    return int(size), unbase(root)


def root_from(leaf, index, size, proof):
    if size == 1:
        require(not proof, "every hash is used")
        return sha256(b"\0" + leaf).digest()
    k = 1 << ((size - 1).bit_length() - 1)
    if index < k:
        return sha256(b"\1" + root_from(leaf, index, k, proof[:-1]) + proof[-1]).digest()
    return sha256(b"\1" + proof[-1] + root_from(leaf, index - k, size - k, proof[:-1])).digest()


def is_understood(event):
    has_known_words = all(event[name] in WORDS[name].split() for name in WORDS if name in event)
    has_known_features = set(event.get("requires", ())) <= FEATURES
    return event["type"] in {*STEPS, *ANNOTATIONS} and has_known_words and has_known_features


class Plan:
    def __init__(self):
        self.has_unknown = False
        self.state, self.events, self.newest, self.end, self.has_receipt = "new", [], {}, {}, False

    def get(self, name):
        return self.newest.get(f"{name}.v1", {})

    def add(self, event):
        kind = event["type"]
        require(event["seq"] == len(self.events), "seq")
        if self.has_unknown or kind in ANNOTATIONS or not is_understood(event):
            self.has_unknown |= not event.get("annotation")
            require(self.has_unknown or not self.get("plan.erased"), "no annotation after erasure")
            self.events.append(event)
            return
        follows, state = STEPS[kind]
        require(self.state in follows.split() and self.meets_condition(event), "lifecycle")
        require(kind != "plan.erased.v1" or not self.has_receipt, "the receipt follows an erasure")
        if kind == "intent.stated.v1":
            self.newest = {"plan.drafted.v1": self.get("plan.drafted")}
        elif kind == "policy.decided.v1":
            state = {"run": "cleared", "ask": "judged", "block": "blocked"}[event["verdict"]]
        elif kind == "run.finished.v1":
            state = event["status"]
        elif kind in ("question.answered.v1", "question.expired.v1"):
            del self.newest["question.asked.v1"]
        self.state = state or self.state
        self.newest[kind] = event
        self.events.append(event)
        if self.state in CLOSED.split():
            self.end = self.end or event

    def meets_condition(self, event):
        request, approval = self.get("approval.requested"), self.get("approval.granted")
        if self.get("run.started"):
            request, approval = self.get("question.asked"), {}
            is_input = event["type"] == "input.given.v1" or event.get("about") == "input"
            if is_input and "interactive" not in self.get("plan.drafted").get("requires", ()):
                return False
            if event["type"] == "input.given.v1":
                return self.get("policy.decided")["verdict"] == "run"
            if event["type"] == "question.asked.v1":
                return not request
            if "approval_id" in event and not request:
                return False
        is_due = bool(request) and event["at_ms"] >= (approval or request)["expires_at_ms"]
        if request and event.get("approval_id", request["approval_id"]) != request["approval_id"]:
            return False
        match event["type"]:
            case "intent.stated.v1":
                return not self.events or event["session_id"] == self.events[0]["session_id"]
            case "plan.drafted.v1":
                return event["version"] == self.get("plan.drafted").get("version", 0) + 1
            case "approval.granted.v1":
                is_allowed = event["channel"] in [*request["channels"], "grant"]
                return (
                    not is_due
                    and is_allowed
                    and (event["channel"] == "grant") == ("grant_id" in event)
                )
            case "question.answered.v1":
                is_allowed = not is_due and event["channel"] in request["channels"]
                return is_allowed or not event["approved"]
            case "approval.expired.v1" | "question.expired.v1":
                return is_due
            case "run.started.v1":
                return not is_due and event["sandbox"] == self.get("plan.drafted")["sandbox"]
            case "plan.erased.v1":
                indexes = [earlier["index"] for earlier in self.events]
                return not self.get("plan.erased") and event["indexes"] == indexes
        return True


def time_text(at_ms):
    moment = datetime(1970, 1, 1, tzinfo=timezone.utc) + timedelta(milliseconds=at_ms)
    return f"{moment:%Y-%m-%dT%H:%M:%S}.{at_ms % 1000:03}+00:00"


def share_safe_receipt(plan):
    draft, decision, outcome = map(plan.get, ("plan.drafted", "policy.decided", "run.finished"))
    end, verdict = plan.end, decision["verdict"]
    last_codes = [ENDS[end["type"]][0]] if end["type"] in ENDS else outcome.get("codes", [])
    return {
        "schema_version": "1.0",
        **dict.fromkeys(("id", "plan_id"), end["stream"]),
        "session_id": plan.get("intent.stated")["session_id"],
        **dict.fromkeys(("command", "cwd", "stdout", "stderr"), "[REDACTED FOR SHARING]"),
        "command_sha256": sha256(draft["private"].encode()).hexdigest(),
        "mode": draft["mode"],
        "risk": decision["risk"],
        "approved": bool(verdict == "run" or plan.get("approval.granted"))
        and plan.state != "expired",
        "policy": {
            "allowed": verdict != "block",
            "risk": decision["risk"],
            "requires_approval": verdict == "ask",
            "reasons": decision["codes"] + last_codes,
            "argv": [],
        },
        "status": outcome.get("status", "cancelled" if plan.state == "cancelled" else "failed"),
        "started_at": time_text((plan.get("run.started") or end)["at_ms"]),
        "finished_at": time_text(end["at_ms"]),
        "duration_ms": outcome.get("duration_ms", 0),
        "exit_code": outcome.get("exit_code"),
        "signal": outcome.get("signal"),
        "output_truncated": outcome.get("truncated", False),
        "sharing_redacted": True,
    }


def ending_sentences(plan):
    event, start = plan.end, ENDS.get(plan.end["type"], (None, None))[1]
    if plan.get("run.finished") and plan.state == "cancelled" and plan.get("run.cancel_requested"):
        event, start = plan.get("run.cancel_requested"), "Cancelled"
    if start is None or start.endswith("."):
        return [start] if start else []
    act = event["body"]
    tail = f": {act['reason']}" if "reason" in act else "."
    return [f"{start} by {act['actor']} through {event['channel']}{tail}"]


def stream_text(line, name, digest):
    if digest is None:
        return ""
    omitted, cut_at = digest.get("omitted_bytes"), digest.get("cut_at", 0)
    marker = f"\n[... {omitted} bytes omitted ...]\n" if omitted else ""
    text = line["receipt"][name].encode()
    data = text[:cut_at] + text[cut_at + len(marker) :]
    data = unbase(line[f"{name}_base64"]) if f"{name}_base64" in line else data
    require(blake3(data).hexdigest() == digest["blake3"], "output matches its digest")
    return data[:cut_at].decode(errors="replace") + marker + data[cut_at:].decode(errors="replace")


def full_receipt(plan, line, pruned_before):
    receipt = share_safe_receipt(plan)
    del receipt["sharing_redacted"]
    draft, ruling = plan.get("plan.drafted")["body"], plan.get("policy.decided")["body"]
    outcome = plan.get("run.finished").get("body", {})
    original = b"".join(
        bytes([ord(c) & 0xFF]) if ord(c) >= 0x10FF80 else c.encode() for c in draft["command"]
    )
    receipt.update(
        command=draft["command"], cwd=draft["cwd"], command_sha256=sha256(original).hexdigest()
    )
    reasons = ruling["reasons"] + outcome.get("reasons", []) + ending_sentences(plan)
    receipt["policy"].update(argv=ruling["words"], reasons=reasons)
    is_pruned = {"stdout", "stderr"} & set(outcome) and plan.end["index"] < pruned_before
    for name in ("stdout", "stderr"):
        receipt[name] = "[PRUNED]" if is_pruned else stream_text(line, name, outcome.get(name))
    return receipt


def proven_events(lines, size, root):
    """By index, each with its private body under `body`."""
    events, head, last = {}, bytes(32), -1
    for line, following in zip(lines, [*lines[1:], {}], strict=False):
        require(set(line) <= {"index", "prev", "public", "private", "proof"}, "known fields")
        index, event, previous = line["index"], parse(line["public"]), bytes.fromhex(line["prev"])
        require(last < index < size and event["index"] == index, "indexes rise")
        require(previous.hex() == line["prev"] and len(previous) == 32, "hex")
        require(index > last + 1 or previous == head, "chain")
        head, last = blake3(previous + line["public"].encode()).digest(), index
        if "proof" in line or following.get("index") != index + 1:
            require(root_from(head, index, size, list(map(unbase, line["proof"]))) == root, "proof")
        if "private" in line:
            require(blake3(line["private"].encode()).hexdigest() == event["private"], "digest")
            event["body"] = parse(line["private"])
        events[index] = event
    return events


def verify(data, key):
    """Whether the bundle is complete, and its receipts."""
    texts = data.decode("utf-8-sig").split("\n")
    header, *lines, end = [parse(text) for text in texts if text.strip()]
    note = header.pop("checkpoint")
    require(header == {"format": "term-mcp-bundle/1", "key": key}, "header")
    size, root = open_note(note, key)
    events = proven_events([line for line in lines if "receipt" not in line], size, root)
    require(end == {"end": {"events": len(events)}}, "end line")
    erasures = [event for event in events.values() if event["type"] == "plan.erased.v1"]
    erased = {index for event in erasures for index in event["indexes"]}
    present = {index for index, event in events.items() if "body" in event}
    require(not present or present | erased >= set(events), "all private bodies or none")
    prunings = [event for event in events.values() if event["type"] == "outputs.pruned.v1"]
    pruned_before = max((event["before_index"] for event in prunings), default=0)
    plans, plan, receipts = {}, None, []
    for line in lines:
        if "receipt" not in line:
            event = events[line["index"]]
            if event["seq"] == 0:
                require(event["stream"] not in plans, "no stream begins twice")
                is_plan = event["type"] == "intent.stated.v1" and is_understood(event)
                plans[event["stream"]] = Plan() if is_plan else None
            require(event["stream"] in plans or event["type"] not in STEPS, "whole from seq 0")
            if plan := plans.get(event["stream"]):
                plan.add(event)
            continue
        require(not (plan.has_unknown or plan.has_receipt), "a receipt that can be recomputed")
        require(set(line) <= {"receipt", "stdout_base64", "stderr_base64"}, "known fields")
        is_full = "body" in plan.get("plan.drafted")
        expected = full_receipt(plan, line, pruned_before) if is_full else share_safe_receipt(plan)
        require(
            line["receipt"] == {**expected, "signature": line["receipt"]["signature"]}, "receipt"
        )
        receipts.append(line["receipt"])
        plan.has_receipt, plan = True, None
    closed = [plan for plan in plans.values() if plan and plan.end and not plan.has_unknown]
    due = [plan for plan in closed if all(event["type"] in FIRST_TYPES for event in plan.events)]
    require(all(plan.has_receipt for plan in due), "one receipt each")
    return len(events) == size, receipts
