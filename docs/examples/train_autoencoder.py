"""Train a small top-k autoencoder with SAELens, on a stored site."""

from itertools import chain, repeat

from sae_lens import SAETrainer, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig

from midstream.store import ActivationDataset, open_store

run = open_store("news.zarr").run()
dataset = ActivationDataset(run, "resid_post", 2, where="position > 0", batch_size=512)
batches = chain.from_iterable(repeat(dataset))

sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=run.width, d_sae=2048, k=32))
sae.cfg.metadata.hook_name = "blocks.2.hook_resid_post"
settings = SAETrainerConfig(
    total_training_samples=1_000_000,
    train_batch_size_samples=512,
    lr=1e-3,
    lr_end=1e-4,
)
SAETrainer(settings, sae, batches).fit().save_inference_model("sae")
