"""Asking the format for its layout, and giving each step of it a key."""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from weightmill import __version__
from weightmill.errors import WeightmillError, needs_verify_extra
from weightmill.formats.inputs import Sources
from weightmill.formats.offers import described
from weightmill.formats.provenance import describe_inputs
from weightmill.layout import Batch, Folder
from weightmill.measuring import Measurement, Planner, Unmeasured, planning
from weightmill.sources.hub.listing import listed_hashes
from weightmill.store.blobs import find_blob
from weightmill.store.digests import digest_of, digest_of_json
from weightmill.store.partition import CUT_RULES, Graph
from weightmill.store.segments import Span, pack_segment
from weightmill.store.signatures import Signature
from weightmill.workflow import source
from weightmill.workflow.build import Build, lies_in
from weightmill.workflow.manifest import Manifest, environments, program_state, settings_of
from weightmill.workflow.measure import TOOLS, program_digest
from weightmill.workflow.plan import Shard, blob_of
from weightmill.workflow.shards import placeholder, whole_source_needed


@dataclass
class Draft:
    """A layout cut into steps, as if nothing were cached."""

    build: Build
    save: Callable[[str | int, Any], None]  # takes the work of each step's job
    threads: int
    finds_results: bool = True  # whether a measurement in the cache serves
    batches: list[int] = field(default_factory=list)  # the output's
    wanted: list[int] = field(default_factory=list)
    is_measuring: bool = False  # whether the layout waits for the steps that are wanted
    results: list[Path] = field(default_factory=list)  # the measurements that it has read
    ending: dict[str, Any] = field(default_factory=dict)  # what the link adds to the batches
    signatures: dict[str, Signature] = field(default_factory=dict)

    def __post_init__(self) -> None:
        started, request = time.time_ns(), self.build.request
        self.sources = Sources(request.settings)
        self.graph = Graph(self.save, self.is_streamed)
        self.planner = Planner(self._find, request.uses_conda, request.is_local)
        try:
            with planning(self.planner):
                layout, accepted = described(self.build.target, self.sources, request.settings)
        except Unmeasured:
            self.is_measuring = True
        else:
            self._cut(layout if isinstance(layout, Folder) else self._folder_of_one(list(layout)))
            self.ending["accepted"] = sorted(accepted)
        self._check_needs()
        read = [path for path in self.extents if not self._is_result(path)]
        for path in read:
            refuse_inside_output(self.build, "The source's file", path)
        self.inputs = source.watch(self.build, self.sources.opened, read, started)

    @property
    def extents(self) -> source.Extents:
        """What is read of the files that stay on disk."""
        extents = source.extents_of(self.graph.names)
        return {path: some for path, some in extents.items() if not self.is_streamed(path)}

    @property
    def nbytes(self) -> int:
        return sum(self.graph.nodes[number].nbytes for number in self.batches)

    def is_streamed(self, path: str) -> bool:
        opened = self.sources.opened.get("source")
        if self.build.request.settings.keep_source or not (opened and opened.hub):
            return False
        return path.removeprefix(f"{opened.folder}/") in opened.shards

    def shards(self) -> dict[str, Shard]:
        opened = self.sources.opened.get("source")
        if self.build.request.settings.keep_source or not (opened and opened.hub):
            return {}
        shards, hub, hashes = {}, opened.hub, listed_hashes(opened.hub)
        for path, extents in source.extents_of(self.graph.names).items():
            if self.is_streamed(path):
                name = os.path.relpath(path, opened.folder)
                identity = digest_of(hashes.get(name) or (hub.repo, hub.commit, name))
                size = opened.shard_sizes[name]
                shards[path] = Shard(hub.repo, hub.commit, name, identity, size, extents)
        return shards

    def digests(self) -> dict[Span, str]:
        self.signatures = source.signatures_of(extents := self.extents)
        digests = source.hash_source(self.build, extents, self.signatures, self.threads)
        for path, shard in self.shards().items():
            digests |= {Span(path, *each): placeholder(shard, each) for each in shard.extents}
        return digests

    def keys(self, digests: dict[Span, str]) -> list[str]:
        """By the number of each step."""
        keys = [""] * len(self.graph.nodes)
        for number, node in self.graph.nodes.items():
            reads = [digests[each] if isinstance(each, Span) else keys[each] for each in node.reads]
            keys[number] = digest_of(
                node.template, reads, list(map(self._program, node.demands.programs))
            )
        return keys

    def manifest(self, digests: dict[Span, str], keys: list[str]) -> Manifest:
        """It also saves what the link adds to the batches, which the manifest's key covers."""
        build, opened = self.build, self.sources.opened
        names = {
            span: name for span, name in self.graph.names.items() if not self._is_result(span.path)
        }
        tools: dict[str, str] = {}
        for folder in self.results:
            tools |= build.cache.recall(TOOLS, folder.name) or {}
        ending = self.ending | {"inputs": describe_inputs(opened, names, digests), "tools": tools}
        self.save("ending", ending)
        settings = [getattr(build.request.settings, name) for name in build.target.settings]
        code = build.request.code if ending.get("documents") else __version__
        programs = set() if build.request.uses_conda else self.planner.programs
        return Manifest(
            digest_of(keys, digest_of_json(ending), settings, code),
            settings_of(build),
            build.request.code,
            {name: program_state(name) for name in sorted(programs)},
            self.inputs,
            any(checkpoint.provisional for checkpoint in opened.values()),
            build.request.run,
        )

    def _folder_of_one(self, pieces: list[Any]) -> Folder:
        return Folder([Batch("the file", {self.build.target.name: pieces})], {})

    def _cut(self, folder: Folder) -> None:
        target = self.build.target
        joined_by = "assemble_files" if target.rule in CUT_RULES else target.rule
        for batch in folder.batches:
            number = self.graph.add_batch(batch, target.rule, joined_by if target.is_folder else "")
            self.batches.append(number)
        documents = folder.documents and self.graph.add_documents(folder.documents)
        self.wanted = [*self.batches, *(documents["steps"] if documents else ())]
        small_files = {name: pack_segment(data) for name, data in folder.small_files.items()}
        self.ending = {"files": small_files, "documents": documents, "copy": folder.provenance}

    def _find(self, steps: Sequence[Measurement]) -> list[Path]:
        self.wanted = [self.graph.add_measurement(step) for step in steps]
        self._check_needs()
        if not (self.finds_results and all(map(os.path.exists, self.extents))):
            raise Unmeasured(steps)
        keys, nodes = self.keys(self.digests()), self.graph.nodes
        folders = [blob_of(self.build, keys[n], "results", nodes[n].nbytes) for n in self.wanted]
        if not all(map(find_blob, folders)):
            raise Unmeasured(steps)
        self.results += folders
        return folders

    def _is_result(self, path: str) -> bool:
        return any(path.startswith(f"{folder}/") for folder in self.results)

    def _check_needs(self) -> None:
        request, nodes = self.build.request, self.graph.nodes
        for node in nodes.values():
            if node.kind != "results":
                continue
            own = [read for read in node.reads if isinstance(read, Span) or not nodes[read].rule]
            if own and self.shards():
                raise whole_source_needed(f"Measuring {node.label}")
            self.planner.programs.update(node.demands.programs)
            for program in node.demands.programs:
                if not (request.uses_conda or shutil.which(program)):
                    raise WeightmillError(
                        f"Measuring {node.label} takes {program}, which is not on PATH. Install "
                        "llama.cpp, or add --sdm conda to take it from envs/."
                    )
            # The plan's own environment has no extras. The measurement runs outside it.
            if not (request.uses_conda or all(map(find_spec, node.demands.libraries))):
                raise needs_verify_extra(f"Measuring {node.label}")
        if request.verification and self.shards():
            raise whole_source_needed("Verification")

    def _program(self, name: str) -> str:
        """Under conda, the plan's job does not run in the environment that has the program."""
        return (
            digest_of(environments(True)) if self.build.request.uses_conda else program_digest(name)
        )


def fetched(make: Callable[[], Draft]) -> Draft:
    """A draft whose files are on disk. All that headers show is refused before the download."""
    draft = make()
    opened = draft.sources.opened.values()
    if source.download(draft.build, opened, draft.extents, draft.nbytes):
        return make()  # Only its values tell whether a head is tied.
    return draft


def refuse_inside_output(build: Build, what: str, path: str) -> None:
    if lies_in(path, build.output) or lies_in(path, build.steps):
        raise WeightmillError(
            f"{what} ({path}) is, or lies inside, the target {build.request.shown}, which the "
            "build would replace. Move it, or set another output_dir."
        )
