"""From the files of a checkpoint to `QuantWeight`s."""
