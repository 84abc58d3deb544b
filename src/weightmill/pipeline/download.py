"""Downloading the shards that a layout reads, and no others."""

from weightmill.checkpoints.checkpoint import HubOrigin
from weightmill.checkpoints.hub import download
from weightmill.pipeline.build import Build
from weightmill.pipeline.inventory import Inventory


def download_weights(build: Build) -> None:
    inventory: Inventory = build.load("inventory")
    for origin in inventory.origins.values():
        if origin.downloads and origin.repo and origin.commit:
            download(HubOrigin(origin.repo, origin.commit), origin.downloads)
