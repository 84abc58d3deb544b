"""Downloading the shards that a layout reads, and no others."""

from weightmill.sources.checkpoints.checkpoint import HubOrigin
from weightmill.sources.hub.client import download
from weightmill.workflow.build import Build
from weightmill.workflow.inventory import Inventory


def download_weights(build: Build) -> None:
    inventory: Inventory = build.load("inventory")
    for origin in inventory.origins.values():
        if origin.downloads and origin.repo and origin.commit:
            download(HubOrigin(origin.repo, origin.commit), origin.downloads)
