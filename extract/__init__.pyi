from .api import extract as extract
from .engine.loaded_model import LoadedModel as LoadedModel
from .engine.loaded_model import load_model as load_model
from .rescoring import rescore as rescore
from .restore_readout import restore as restore
from .toys.grid import train as train
