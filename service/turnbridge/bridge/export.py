"""A rollout's samples and tree, read from the store. Safe to run in a thread while turns go on."""

from collections.abc import Iterator
from functools import cache

from turnbridge.bridge.live import LiveRollout
from turnbridge.media.outgoing import chat_message, hash_url
from turnbridge.rollout.flatten import StoredTurn, flatten, is_trainable, media_span, outline
from turnbridge.rollout.records import RowLayout, TurnRecord
from turnbridge.rollout.routing import joined_layout, widened
from turnbridge.rollout.tree import Node
from turnbridge.store import Store
from turnbridge.wire.rollouts import SamplesQuery, TurnSummary
from turnbridge.wire.tokens import RoutedExperts, Sample


class Exporter:
    """Takes its view of the rollout when it is made, on the event loop."""

    def __init__(self, rollout: LiveRollout, options: SamplesQuery, store: Store, type_ids: dict[int, int]) -> None:
        tree = rollout.tree
        picked = {tree.get(turn_id, "leaf").id for turn_id in options.leaf}
        leaves = [node for node in tree.nodes.values() if node.id in picked] if picked else tree.leaves()
        self.num_samples = len(leaves)
        self.media_hashes: dict[str, None] = {}
        """Those of the samples made so far, in order."""
        self._paths = (tree.path(leaf.id) for leaf in leaves)  # a stored turn's ancestors never change
        self._rollout = rollout
        self._summary = store.index.summary(rollout.row)
        self._options = options
        self._store = store
        self._type_ids = type_ids
        self._trained: set[str] = set()

    def url(self, media_hash: str) -> str:
        return self._store.files.read_media(media_hash).url.decode()

    def samples(self) -> Iterator[tuple[Sample, Iterator[bytes | memoryview]]]:
        """Each sample without its routing's data, which follows a turn at a time and is never whole in memory."""
        for path in self._paths:
            records = self._store.records(self._rollout.row, path)
            layouts = [(node, record.tokens.rows) for node, record in zip(path, records, strict=True)]
            pieces = [(node, rows) for node, rows in layouts if rows and self._options.routed_experts]
            whole = joined_layout([rows for _, rows in pieces]) if pieces else None
            yield self._sample(records, whole), self._routing(pieces, whole.dtype) if whole else iter(())

    def _routing(self, pieces: list[tuple[Node, RowLayout]], dtype: str) -> Iterator[bytes | memoryview]:
        for node, rows in pieces:
            (data,) = self._store.files.read(self._rollout.id, [node.routing])
            yield widened(data, rows.dtype, dtype)

    def _trains(self, record: TurnRecord) -> bool:
        """A turn that several samples share trains in the first."""
        is_first = record.id not in self._trained
        self._trained.add(record.id)
        return is_first and is_trainable(record, self._rollout.options.train_constrained)

    def _sample(self, records: list[TurnRecord], rows: RowLayout | None) -> Sample:
        rollout, options = self._rollout, self._options
        self.media_hashes |= {item.hash: None for record in records for item in record.tokens.media}
        url, by_hash = cache(self.url), options.media == "table"
        messages = (message for record in records for message in (*record.messages, record.reply))
        is_raw = any(record.logprobs_mode == "raw_logprobs" for record in records)
        tokens = flatten(list(map(StoredTurn, records)), self._trains, (lambda _: None) if by_hash else url)
        if rows:
            tokens["routed_experts"] = RoutedExperts(b"", rows.shape, rows.dtype, rows.start)
        return Sample(
            **tokens,
            rollout=rollout.id,
            turns=[record.id for record in records],
            finish_reason=records[-1].finish_reason,
            logprobs_mode="raw_logprobs" if is_raw else "processed_logprobs",
            mm_token_type_id_map=self._type_ids,
            adapter=rollout.options.adapter,
            group=rollout.options.group,
            reward=self._summary.reward,
            metadata=self._summary.metadata,
            tools=records[0].setup.tools if options.messages and records[0].setup else None,
            messages=(
                [chat_message(message, hash_url if by_hash else url) for message in messages]
                if options.messages
                else None
            ),
        )


def turn_summary(record: TurnRecord, *, delivered: bool) -> TurnSummary:
    return TurnSummary(
        **outline(record),
        created_at=record.created_at,
        messages=[chat_message(message, hash_url) for message in record.messages],
        media=[media_span(item) for item in record.tokens.media],
        weight_versions=record.tokens.weight_versions,
        delivered=delivered,
    )
