"""`features`, for a transcoder that needs the gain of a norm from the model too."""

import numpy as np

from ..analyze.autoencoders.api import FeatureOptions, find_features
from ..analyze.autoencoders.ranking_result import RankingResult
from ..analyze.autoencoders.result import FeatureResult
from ..analyze.common.asking import analysis
from ..store.runs import Run
from .common.experiment import ModelOptions


class TranscoderOptions(FeatureOptions, ModelOptions):
    pass


@analysis(TranscoderOptions)
def features(run: Run, options: TranscoderOptions) -> FeatureResult | RankingResult:
    """`midstream.analyze.features`, which also takes a transcoder of an MLP's own input. Only that loads the model."""

    def mlp_norm(layer: int) -> tuple[np.ndarray, np.ndarray] | None:
        from ..extract.engine.editor import Editor
        from ..extract.model.mlp_norms import mlp_norm

        given = {name: getattr(options, name) for name in ("model", "device", "trust_remote_code")}
        with Editor(run, **given) as editor:
            return mlp_norm(editor.engine.adapter, layer, run.manifest.readout)

    return find_features(run, options, mlp_norm)
