"""A pretrained model's files, from a disk or from the Hugging Face hub."""

from pathlib import Path

WEIGHTS = "model.safetensors"


def local_file(weights: str | Path, name: str = WEIGHTS) -> Path:
    """`weights` is a repository, a folder, or a safetensors file with any other file beside it."""
    path = Path(weights).expanduser()
    if path.exists():
        file = path / name if path.is_dir() else path if name == WEIGHTS else path.with_name(name)
        if not file.is_file():
            raise ValueError(f"There is no file {file}. Fetch it from where the weights came from.")
        return file
    if path.suffix == ".safetensors" or path.is_absolute():
        raise ValueError(
            f"There is no file {path}. Give a safetensors file, or a name such as timm/resnet18.a1_in1k."
        )
    try:
        import huggingface_hub
    except ImportError as error:
        raise ValueError(
            f"Downloading {weights} needs huggingface_hub, which cannot be imported ({error}). "
            f"Run: pip install huggingface-hub. Or give the path of its {WEIGHTS}."
        ) from error
    cached = huggingface_hub.try_to_load_from_cache(str(weights), name)
    try:
        return Path(
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(str(weights), name)
        )
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise ValueError(
            f"Could not get {weights} from the Hugging Face hub ({type(error).__name__}). Check the name, "
            f"or fetch https://huggingface.co/{weights}'s {name} and give the folder that has it."
        ) from error
