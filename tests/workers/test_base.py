import importlib
import pkgutil
import subprocess
import sys
from types import SimpleNamespace

import nvtx
import pytest
import torch

import forerun
from forerun import (
    DSparkDecodingConfig,
    MTPDecodingConfig,
    MTPEagleWorker,
    NGramDecodingConfig,
    SamplingParams,
    SpecWorkerBase,
    get_spec_worker,
    register_worker,
)
from forerun.config import DecodingConfig
from forerun.kernels.attention import dense
from forerun.testing import ToyHost, toy_host
from forerun.testing.toy_model import ToyAttention
from tests.models import tiny_llm, tiny_model

CONFIG = DecodingConfig()


class Calls(SpecWorkerBase):
    """Runs `draft_model` on the metadata."""

    def _forward_impl(self, ids, positions, hidden, logits, metadata, step, draft_model):
        return draft_model(metadata)


def run(worker, metadata, action):
    return worker(None, None, None, None, metadata, None, action)


class ForwardMixin:
    def forward(self):
        pass


class CallMixin:
    def __call__(self):
        pass


class Deaf(Calls):
    def __init_subclass__(cls):
        pass


@pytest.mark.parametrize(
    ("bases", "body"),
    [
        ((SpecWorkerBase,), {"forward": print}),
        ((Calls,), {"forward": print}),
        ((MTPEagleWorker,), {"__call__": print}),
        ((ForwardMixin, Calls), {}),
        ((CallMixin, Calls), {}),
        ((Deaf,), {"forward": print}),
    ],
)
def test_a_class_statement_cannot_displace_forward(bases, body):
    with pytest.raises(TypeError, match=r"Rogue.*_forward_impl"):
        type("Rogue", bases, body)


def test_a_mixin_listed_last_displaces_nothing():
    worker = type("Fine", (Calls, ForwardMixin), {})(CONFIG)
    assert run(worker, SimpleNamespace(spec_dec_fields=()), lambda metadata: 5) == 5


@pytest.mark.parametrize("owner", [SpecWorkerBase, Calls, Calls(CONFIG)])
@pytest.mark.parametrize("name", ["forward", "__call__"])
def test_assigning_forward_later_is_refused(owner, name):
    with pytest.raises(TypeError, match="_forward_impl"):
        setattr(owner, name, print)


def test_a_worker_needs_forward_impl():
    with pytest.raises(TypeError, match="_forward_impl"):
        type("Empty", (SpecWorkerBase,), {})(CONFIG)


def host_metadata():
    fields = {
        "lengths": torch.tensor([3, 4]),
        "rebound": torch.tensor([1.0]),
        "resized": torch.arange(4),
        "expanded": torch.tensor([7]).expand(3),
        "count": 2,
        "nested": [1, [2], torch.tensor([5])],
        "table": {"a": 1},
        "mask": None,
    }
    return SimpleNamespace(**fields, spec_dec_fields=list(fields), undeclared=0)


def vandalise(metadata):
    metadata.lengths += 1
    metadata.rebound.zero_()
    metadata.rebound = torch.ones(9)
    metadata.resized.resize_(2).fill_(9)
    metadata.expanded[0] = 0
    metadata.count = 0
    metadata.nested[1].append(3)
    metadata.nested.pop().zero_()
    metadata.table["b"] = metadata.table.pop("a")
    del metadata.mask
    metadata.undeclared = 1


@pytest.mark.parametrize(
    "error", [None, torch.OutOfMemoryError("full"), KeyboardInterrupt(), SystemExit(1)]
)
@pytest.mark.parametrize("inference", [False, True])
def test_metadata_is_restored_in_place_however_the_step_ends(error, inference):
    def action(metadata):
        with torch.inference_mode(inference):
            vandalise(metadata)
        if error is not None:
            raise error
        return "result"

    with torch.inference_mode(inference):
        metadata = host_metadata()
    before, address, worker = dict(vars(metadata)), metadata.lengths.data_ptr(), Calls(CONFIG)
    for _ in range(2):
        if error is None:
            assert run(worker, metadata, action) == "result"
        else:
            with pytest.raises(type(error)) as caught:
                run(worker, metadata, action)
            assert caught.value is error
        for name in metadata.spec_dec_fields:
            assert getattr(metadata, name) is before[name]
            assert repr(getattr(metadata, name)) == repr(getattr(host_metadata(), name))
    assert metadata.lengths.data_ptr() == address
    assert metadata.undeclared == 1


def test_hooks_and_compilation_still_work():
    def action(metadata):
        metadata.lengths += 1
        return metadata.lengths * 2

    worker = Calls(CONFIG)
    worker.register_forward_hook(lambda module, arguments, output: output + 1)
    metadata = SimpleNamespace(lengths=torch.tensor([3]), spec_dec_fields=["lengths"])
    assert run(torch.compile(worker, backend="eager"), metadata, action) == 9
    worker.compile(backend="eager")
    assert run(worker, metadata, action) == 9
    assert metadata.lengths == 3


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo can't trace an enum.Flag")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_real_worker_compiles_to_one_graph(dtype, monkeypatch):
    # In bfloat16, eager attention then takes the way of long contexts.
    monkeypatch.setattr(dense, "HAS_QUICKER_PRODUCTS", True)
    monkeypatch.setattr(dense, "MIN_PRODUCT_WORK", 0)
    llm = tiny_llm("tree", tiny_model(dtype=dtype), config={"max_draft_len": 2})
    params = SamplingParams(temperature=0)
    graphs, drafts = [], []
    for compiles in (False, True):
        if compiles:
            llm.worker.compile(
                backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True
            )
        result = llm.submit([1, 2, 3], params)
        with llm.watch(lambda update: drafts.append((update.new_tokens, update.next_drafts))):
            llm.step()
            llm.step()
        llm.abort(result)
    assert len(graphs) == 2  # the prompt's step, and a decode step
    assert drafts[:2] == drafts[2:]


def test_nvtx_ranges_mark_the_step_and_its_phases(monkeypatch):
    llm, annotate, names = tiny_llm("eagle"), nvtx.annotate, []
    monkeypatch.setattr(nvtx, "annotate", lambda name, **kw: names.append(name) or annotate(name))
    llm.generate([1], SamplingParams(max_tokens=1))
    assert names == ["target", "step", "verify", "draft", "commit"]


def test_every_module_imports_and_every_worker_constructs():
    for module in pkgutil.walk_packages(forerun.__path__, "forerun."):
        # A plug-in's parts need its engine, and `make test-hosts` imports them there.
        if not module.name.startswith(
            ("forerun.integrations.vllm.", "forerun.integrations.sglang.")
        ):
            importlib.import_module(module.name)
    configs = [
        None,
        NGramDecodingConfig(),
        MTPDecodingConfig().resolve(1),
        MTPDecodingConfig().resolve(2),
        MTPDecodingConfig(use_dynamic_tree=True).resolve(1),
        DSparkDecodingConfig().resolve(7),
    ]
    assert [type(get_spec_worker(config)).__name__ for config in configs] == [
        "PlainWorker",
        "NGramWorker",
        "MTPEagleWorker",
        "MTPWorker",
        "MTPEagleDynamicTreeWorker",
        "DSparkWorker",
    ]


def test_importing_forerun_loads_nothing_of_the_hf_extra():
    extras = {"transformers", "huggingface_hub", "safetensors", "typer", "rich", "yaml"}
    code = f"import sys, forerun, forerun.testing; print(set(sys.modules) & {extras})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_worker_refuses_a_config_that_is_not_its_own():
    with pytest.raises(TypeError, match="resolve"):
        MTPEagleWorker(MTPDecodingConfig())
    with pytest.raises(TypeError, match="resolve"):
        get_spec_worker(MTPDecodingConfig())
    with pytest.raises(ValueError, match="vanilla"):
        MTPEagleWorker(MTPDecodingConfig().resolve(2))


def test_registration_links_only_the_users_own_config():
    class Mine(NGramDecodingConfig):
        pass

    register_worker(Mine)(Calls)
    assert type(get_spec_worker(Mine())) is Calls
    assert type(get_spec_worker(NGramDecodingConfig())) is forerun.NGramWorker
    with pytest.raises(TypeError, match="subclass"):
        register_worker(NGramDecodingConfig)


@pytest.mark.parametrize("name", ["forward", "__call__"])
def test_a_mixin_that_gains_an_entry_point_later_displaces_nothing(name):
    class Mixin:
        pass

    worker, metadata = type("Late", (Mixin, Calls), {})(CONFIG), host_metadata()
    setattr(Mixin, name, lambda self, *arguments: arguments[6](arguments[4]))
    run(worker, metadata, vandalise)
    assert metadata.count == 2


GROWTH = {
    "resize_": lambda tensor: tensor.resize_(4096).fill_(9),
    "resize_as_": lambda tensor: tensor.resize_as_(torch.empty(4096)).fill_(9),
    "out": lambda tensor: torch.full((4096,), 9, out=tensor.resize_(0)),
    "a view": lambda tensor: tensor[:2].resize_(4096).fill_(9),
}


@pytest.mark.parametrize("growth", GROWTH)
def test_a_tensor_that_grew_comes_back_at_its_address(growth, native_device):
    lengths = torch.arange(4, device=native_device)
    metadata = SimpleNamespace(lengths=lengths, spec_dec_fields=["lengths"])
    address, view = lengths.data_ptr(), lengths[1:]
    grown = run(Calls(CONFIG), metadata, lambda own: GROWTH[growth](own.lengths).sum())
    assert grown == 9 * 4096
    assert (lengths.data_ptr(), view.data_ptr()) == (address, address + 8)
    assert lengths.tolist() == [0, 1, 2, 3]


def test_an_output_that_fits_still_reaches_the_hosts_other_views():
    lengths = torch.arange(4)
    view = lengths[1:]

    def action(metadata):
        torch.add(metadata.lengths, 1, out=metadata.lengths)
        return view.tolist()

    metadata = SimpleNamespace(lengths=lengths, spec_dec_fields=["lengths"])
    assert run(Calls(CONFIG), metadata, action) == [2, 3, 4]
    assert view.tolist() == [1, 2, 3]


class InPlaceAttention(ToyAttention):
    """Keeps its rows' cells in one buffer, as a host with graphs of its own would."""

    spec_dec_fields = ("_layout", "cells")

    def __init__(self, caches, layout, depth):
        self.cells = torch.empty(0, dtype=torch.long, device=caches.device)
        super().__init__(caches, layout, depth)

    @property
    def layout(self):
        return self._layout

    @layout.setter
    def layout(self, layout):
        self._layout = layout
        torch.add(layout.cells, 0, out=self.cells.resize_(0))

    def store(self, cache, rows):
        slots = self.layout.slots[self.layout.requests]
        self.caches[cache, slots, self.cells.where(self.layout.is_real, -1)] = rows


def test_a_declared_tensor_is_restored_after_real_steps(monkeypatch):
    host = ToyHost()
    config = MTPDecodingConfig(max_draft_len=3, use_dynamic_tree=True).resolve(1)
    worker, drafter, grew = get_spec_worker(config), host.model.mtp_drafter(), []
    subject = host.subject(worker, drafter)
    expected = subject.trace()
    monkeypatch.setattr(toy_host, "ToyAttention", InPlaceAttention)

    def around(call, metadata, step):
        address, cells = metadata.cells.data_ptr(), metadata.cells.tolist()
        with drafter.register_forward_hook(
            lambda *_: grew.append(len(metadata.cells) > len(cells))
        ):
            output = call()
        assert (metadata.cells.data_ptr(), metadata.cells.tolist()) == (address, cells)
        return output

    assert subject.trace(around) == expected
    assert any(grew)
