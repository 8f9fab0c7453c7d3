"""Finding a model, and loading its weights: from the Hub, a folder, or memory."""

import copy
import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from ...schemas.kinds import NUMBERS, TEXT, ModelKind
from ...system.errors import InputError, MidstreamError, ModelError, OutOfMemory, first_line
from ...system.memory import most_memory
from ...system.terminal import format_bytes
from ..toys.model import ToyTransformer, find_toys, load_toy
from .adapters import Adapter, NumberAdapter, TextAdapter
from .devices import free_bytes, is_out_of_memory
from .families import context_length, needs_eager_attention, quantisation, require_supported, uncompiled
from .offloading import load_offloaded
from .surroundings import no_hub_kernels
from .untrained import Draw, drawing

ADAPTER = "adapter_config.json"
HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
VOLATILE = {"transformers_version", "dtype", "torch_dtype", "use_cache", "architectures", "auto_map"}
DEQUANTISED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
"""The methods that transformers can undo as it loads, with the class that asks for that."""
ALWAYS_FITS = 2**24
"""A model whose layers times its width squared are fewer has about 200 million weights at most, and is not weighed."""
OFFLOADING = "To extract, use --offload, which loads a layer at a time."
SMALLER = "Another --device may hold it; or to extract, a smaller --dtype or --device-map auto."


class Placement(NamedTuple):
    """Where a model's weights go, and as what."""

    dtype: torch.dtype
    device: torch.device
    device_map: Any = None
    offload: bool = False


class Shape(NamedTuple):
    n_layers: int
    width: int
    context: int | None
    """The most tokens that a prompt can have."""
    n_outputs: int


@dataclass(kw_only=True)
class Source(ABC):
    """All that is known of a model before its weights are loaded."""

    kind: ClassVar[ModelKind]
    name: str
    origin: Literal["hub", "folder", "memory"]
    tokenizer: Any = None
    model: Any = None
    path: Path | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def dtype(self) -> object:
        """That of the checkpoint."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The config, without what changes no number or could name a local path."""

    def follow(self, model: Any) -> None:
        """Take `settings` from the loaded model from now on."""
        self.model = model

    def require_offloadable(self) -> None:
        if self.origin == "memory":
            raise InputError("--offload reads a checkpoint. Give the model's name or folder, not the model.")

    @abstractmethod
    def adapt(self, model: Any) -> Adapter: ...

    @abstractmethod
    def load(self, place: Placement, draw: Draw | None) -> Any:
        """The model with its weights, or with untrained ones from a `draw`."""


class ToySource(Source):
    kind = NUMBERS

    @property
    def shape(self) -> Shape:
        return Shape(self.model.shape["depth"], self.model.shape["width"], self.model.shape["context"], 1)

    @property
    def dtype(self) -> object:
        return torch.float32

    def settings(self) -> dict[str, Any]:
        return dict(self.model.shape)

    def adapt(self, model: Any) -> Adapter:
        return NumberAdapter(model)

    def load(self, place: Placement, draw: Draw | None) -> Any:
        if draw is None:
            return self.model.to(place.device, place.dtype)
        with drawing(draw):  # a toy seeds itself, so these are the weights from which its training began
            model = ToyTransformer(**self.model.shape)
        return model.to(place.device, place.dtype)


@dataclass(kw_only=True)
class TextSource(Source):
    kind = TEXT
    config: Any = None
    base: str | None = None
    """For an adapter's folder or repo, the model that it adapts."""

    @property
    def shape(self) -> Shape:
        text = self.config.get_text_config()
        return Shape(text.num_hidden_layers, text.hidden_size, context_length(text), text.vocab_size)

    @property
    def dtype(self) -> object:
        return self.config.dtype or self.config.get_text_config().dtype

    def settings(self) -> dict[str, Any]:
        config = json.loads(self.config.get_text_config().to_json_string(use_diff=False))
        for layer in self.model.modules() if self.model else ():
            if hasattr(layer, "merged_adapters"):
                config["set of adapters"] = [] if layer.disable_adapters else list(layer.active_adapters)
                break
        return {k: v for k, v in config.items() if k not in VOLATILE and not re.search(r"^_|path", k)}

    def follow(self, model: Any) -> None:
        self.model, self.config = model, model.config

    def adapt(self, model: Any) -> Adapter:
        return TextAdapter(model)

    def load(self, place: Placement, draw: Draw | None) -> Any:
        import transformers
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        causal = self.config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or hasattr(
            self.config, "auto_map"
        )
        auto: Any = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
        dtype, device, device_map, offload = place
        options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": self.trust_remote_code}
        if needs_eager_attention(self.config.get_text_config()):
            options["attn_implementation"] = "eager"
        method, location = quantisation(self.config), self.path or self.name
        cure = SMALLER if offload or method or draw or self.base else f"{OFFLOADING} {SMALLER}"
        with _explaining(f"{self.name}, which is quantised with {method}" if method else self.name, cure):
            skeleton = partial(self._skeleton, auto, dict(options))
            if not (offload or device_map or (method and method not in DEQUANTISED)):
                self._require_room(skeleton, device, cure)
            if draw:
                with drawing(draw):
                    model = self._unloaded(auto, self.config, options)
                return _spread(model, device_map) if device_map else model.to(device)
            if method in DEQUANTISED:
                options["quantization_config"] = getattr(transformers, DEQUANTISED[method])(dequantize=True)
            load = partial(self._pretrained, auto, location, **options)
            if offload:
                return load_offloaded(skeleton(), dtype, device, dtype != self.dtype, load)
            model = load(device_map=device_map or (None if device.type == "cpu" else {"": device}))
            if method and not hasattr(model, "hf_quantizer") and method not in DEQUANTISED:
                raise ModelError(f"{self.name} is quantised with {method}, which transformers does not know.")
            return self._with_adapter(model.to(dtype) if method in DEQUANTISED else model)

    def _unloaded(self, auto: Any, config: Any, options: dict[str, Any]) -> Any:
        """If transformers has to fetch the model's own code, it takes the latest unless it is told a revision."""
        code = getattr(config, "auto_map", {}).get(auto.__name__, "--")
        known = auto._model_mapping.get(type(config), None)
        fetches = "--" not in code and (not known or known.__module__.startswith("transformers."))
        pinned = self.trust_remote_code and fetches and self.revision and not self.base
        return auto.from_config(config, **options, **{"code_revision": self.revision} if pinned else {})

    def _skeleton(self, auto: Any, options: dict[str, Any]) -> Any:
        """The model with no weights."""
        with torch.device("meta"):
            return self._unloaded(auto, copy.deepcopy(self.config), options)

    def _pretrained(self, auto: Any, location: str | Path, **options: Any) -> Any:
        model, report = auto.from_pretrained(
            self.base or location,
            revision=None if self.base else self.revision,
            output_loading_info=True,
            use_kernels=False,
            **options,
        )
        if missing := sorted(report["missing_keys"]):
            raise ModelError(
                f"{self.name} lacks {len(missing)} weights that its config needs, such as {missing[0]}."
            )
        return model

    def _require_room(self, skeleton: Callable[[], Any], device: torch.device, cure: str) -> None:
        """Before anything is downloaded. Where the host runs out of memory, it kills the process without a word."""
        if self.shape.n_layers * self.shape.width**2 < ALWAYS_FITS:
            return
        needed = sum(weight.nbytes for weight in skeleton().parameters())
        if needed > (room := free_bytes(device) if device.type == "cuda" else most_memory()):
            raise OutOfMemory(
                f"The weights of {self.name} take {format_bytes(needed)}, and {device} has room for "
                f"{format_bytes(room)}. {cure}"
            )

    def require_offloadable(self) -> None:
        super().require_offloadable()
        if self.base:
            raise InputError("--offload takes no adapter. Merge it into its model with PEFT, and save that.")
        if method := quantisation(self.config):
            raise InputError(f"--offload takes no quantised model, and {self.name} uses {method}.")

    def _with_adapter(self, model: Any) -> Any:
        if not self.base:
            return model
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "error", "Found missing adapter keys"
            )  # or it would run as the base model
            peft = import_module("peft").PeftModel
            return _adapted(peft.from_pretrained(model, self.path or self.name, revision=self.revision))


def _spread(model: Any, device_map: Any) -> Any:
    """Placed as transformers places a checkpoint."""
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    if isinstance(device_map, str):
        blocks = list[str](model._no_split_modules or ())
        memory = get_balanced_memory(
            model, no_split_module_classes=blocks, low_zero=device_map == "balanced_low_0"
        )
        device_map = infer_auto_device_map(model, None if device_map == "sequential" else memory, blocks)
    return dispatch_model(model, device_map, skip_keys=model._skip_keys_device_placement)


def open_sources(
    model: Any, *, tokenizer: Any = None, revision: str | None = None, trust_remote_code: bool = False
) -> list[Source]:
    """The model, or each model of a folder of toy checkpoints."""
    if isinstance(model, torch.nn.Module):
        return [_in_memory(model, tokenizer)]
    if not isinstance(model, str | Path) or not str(model):
        raise InputError(f"The model must be a name on the Hub, a folder or a loaded model, not {model!r}.")
    path = Path(model).expanduser()
    if path.is_dir() and not any((path / name).exists() for name in ("config.json", ADAPTER)):
        if not (toys := find_toys(path)):
            raise ModelError(
                f"{model} holds no model: it has no config.json, and no finished checkpoint of `midstream train`."
            )
        return [_toy(folder.resolve()) for folder in toys]
    if not path.is_dir() and (isinstance(model, Path) or not re.fullmatch(HUB_NAME, model)):
        raise ModelError(f"There is no model folder at {model}.")

    from transformers import AutoConfig, AutoTokenizer

    source = TextSource(name=str(model), origin="hub", trust_remote_code=trust_remote_code)
    if path.is_dir():
        source.path = path.resolve()
        source.name, source.origin = source.path.name, "folder"
    with _explaining(str(model)):
        location = source.path or source.name
        source.base = _base_of(location, revision)
        source.config = AutoConfig.from_pretrained(
            source.base or location,
            revision=None if source.base else revision,
            trust_remote_code=trust_remote_code,
        )
        require_supported(source.name, source.config)
        if not source.path:
            source.revision = _commit(source.name, ADAPTER if source.base else "config.json", revision)
        borrows = source.base and not _file(location, "tokenizer_config.json", source.revision)
        source.tokenizer = tokenizer or AutoTokenizer.from_pretrained(
            source.base if borrows else location,
            revision=None if borrows else source.revision,
            trust_remote_code=trust_remote_code,
        )
    return [source]


def _file(location: str | Path, name: str, revision: str | None) -> str | None:
    from transformers.utils import cached_file

    return cached_file(location, name, revision=revision, _raise_exceptions_for_missing_entries=False)


def _base_of(location: str | Path, revision: str | None) -> str | None:
    """The model that a folder or a repo adapts, if it holds only an adapter."""
    if _file(location, "config.json", revision) or not (found := _file(location, ADAPTER, revision)):
        return None
    base = json.loads(Path(found).read_bytes()).get("base_model_name_or_path")
    if not base or not (Path(base).is_dir() or re.fullmatch(HUB_NAME, base)):
        raise ModelError(
            f"The adapter's base model, {base!r}, is neither a folder nor a name on the Hub. Set "
            f"base_model_name_or_path in its {ADAPTER}."
        )
    if not find_spec("peft"):
        raise ModelError("This is an adapter, and loading it needs the library peft: pip install peft")
    return base


def _commit(name: str, file: str, revision: str | None) -> str | None:
    """The commit that the config has just been fetched from, so that every other file comes from it too."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, file, revision=revision)
    return Path(cached).parent.name if isinstance(cached, str) else revision


def _toy(folder: Path) -> Source:
    model, record = load_toy(folder)
    columns = {
        "depth": model.shape["depth"],
        "seed": model.shape["seed"],
        "steps": record.get("recipe", {}).get("steps"),
    }
    return ToySource(name=folder.name, origin="folder", model=model, path=folder, columns=columns)


def _adapted(wrapper: Any) -> Any:
    """PEFT puts an adapter's layers inside the base model."""
    if wrapper.active_peft_config.is_prompt_learning:
        raise ModelError("Adapters that learn a prompt add positions of their own, and are not supported.")
    return uncompiled(wrapper.get_base_model())


def _in_memory(model: Any, tokenizer: Any) -> Source:
    model = uncompiled(model)
    if isinstance(model, ToyTransformer):
        return ToySource(name="toy", origin="memory", model=model, columns={"depth": model.shape["depth"]})
    if hasattr(model, "get_base_model"):
        model = _adapted(model)
    if not hasattr(model, "config"):
        raise ModelError(f"{type(model).__name__} is not a transformers model.")
    name = Path(model.name_or_path).name or model.config.model_type
    require_supported(name, model.config, loaded=model.can_generate())
    return TextSource(name=name, origin="memory", config=model.config, tokenizer=tokenizer, model=model)


@contextmanager
def _explaining(name: str, cure: str = SMALLER) -> Iterator[None]:
    """Turn the many ways in which loading fails into a line that names the cause and the cure."""
    from huggingface_hub import errors
    from transformers.utils import logging

    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with no_hub_kernels():
            yield
    except MidstreamError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"Out of memory in loading {name}. {cure}") from None
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        reasons = {
            errors.GatedRepoError: "it is gated. Accept its terms on huggingface.co, then run `hf auth login`",
            errors.RevisionNotFoundError: "it has no such --revision",
            errors.RepositoryNotFoundError: "it is neither a folder nor a model on the Hub. Check the name, "
            "or run `hf auth login` if it is private",
            errors.LocalEntryNotFoundError: "it is not a folder, and the Hub did not provide it. Check the "
            "name, your access to it, and the connection",
        }
        found = [text for kind, text in reasons.items() if any(isinstance(each, kind) for each in causes)]
        if "trust_remote_code" in str(error):
            found = ["it needs to run its own code. If you trust that code, pass --trust-remote-code"]
        raise ModelError(
            f"Cannot load {name}: {found[0] if found else first_line(error).rstrip('.')}."
        ) from error
    finally:
        if bars:
            logging.enable_progress_bar()
