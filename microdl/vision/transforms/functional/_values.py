"""Changing the values of pixels where they lie. Pillow does it for a PIL image, and so rounds as it does elsewhere."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from microdl._dtype import float32, uint8
from microdl._errors import DTypeError, ShapeError
from microdl._ops.compare import where
from microdl._ops.creation import from_numpy
from microdl._ops.join import cat
from microdl._tensor import Tensor
from microdl.nn.functional import conv2d
from microdl.vision import tv_tensors
from microdl.vision._pixels import check_picture, check_tensor, per_channel, tensor_like
from microdl.vision.transforms.functional._convert import get_dimensions, pil_to_tensor, to_dtype, to_pil_image
from microdl.vision.transforms.functional._geometry import pad
from microdl.vision.transforms.functional._kinds import as_float, changes_values, rounded_like, white_of


def normalize(tensor: Tensor, mean: Any, std: Any, inplace: bool = False) -> Tensor:
    """`(tensor - mean) / std`, where each is one number or one for each channel."""
    if isinstance(tensor, tv_tensors.Mask):
        return tensor
    check_tensor("normalize", tensor)
    if not tensor.dtype.is_floating_point:
        raise DTypeError(f"normalize needs a float tensor, got {tensor.dtype}; ToTensor() gives one")
    channels = tensor.shape[-3]
    shift, spread = per_channel("normalize: mean", mean, channels), per_channel("normalize: std", std, channels)
    if not spread.all():
        raise ValueError(f"normalize: std must not be zero, got {std}")
    result = tensor.sub_(tensor_like(tensor, shift)) if inplace else tensor - tensor_like(tensor, shift)
    result = result.div_(tensor_like(tensor, spread))
    return tv_tensors.Image(result[...]) if isinstance(tensor, tv_tensors.Image) else result  # whose range is new


@changes_values
def rgb_to_grayscale(img: Any, num_output_channels: int = 1) -> Any:
    """An image's brightness, in 1 channel or 3 equal ones."""
    channels, height, width = get_dimensions(img)
    if num_output_channels not in (1, 3):
        raise ValueError(f"rgb_to_grayscale: num_output_channels must be 1 or 3, got {num_output_channels}")
    if not isinstance(img, Tensor):
        return img.convert("L").convert("RGB" if num_output_channels == 3 else "L")
    if channels not in (1, 3):
        raise ShapeError(f"rgb_to_grayscale needs 1 or 3 channels, got shape {tuple(img.shape)}")
    if channels == 3:
        red, green, blue = (img[..., channel : channel + 1, :, :] for channel in range(3))
        img = (0.2989 * red + 0.587 * green + 0.114 * blue).to(img.dtype)
    return img.expand(*img.shape[:-3], num_output_channels, height, width).clone()


@changes_values
def erase(img: Tensor, i: int, j: int, h: int, w: int, v: Tensor, inplace: bool = False) -> Tensor:
    """Fill the `h` by `w` rectangle whose top left corner is at row `i` and column `j` with `v`."""
    check_tensor("erase", img)
    result = img if inplace else img.clone()
    result[..., i : i + h, j : j + w] = v.to(img.device, img.dtype) if isinstance(v, Tensor) else v
    return result


# Blends: a factor of 1 gives the image, 0 a plainer one, and more than 1 leads away from the plainer one


@changes_values
def adjust_brightness(img: Any, brightness_factor: float) -> Any:
    """Multiply the brightness: 0 gives black."""
    _check_blend("adjust_brightness", img, brightness_factor)
    if not isinstance(img, Tensor):
        return _enhanced(img, "Brightness", brightness_factor)
    return _blend(img, 0, brightness_factor)


@changes_values
def adjust_contrast(img: Any, contrast_factor: float) -> Any:
    """Multiply the contrast: 0 gives the image's mean grey."""
    _check_blend("adjust_contrast", img, contrast_factor)
    if not isinstance(img, Tensor):
        return _enhanced(img, "Contrast", contrast_factor)
    return _blend(img, as_float(rgb_to_grayscale(img)).mean((-3, -2, -1), keepdim=True), contrast_factor)


@changes_values
def adjust_saturation(img: Any, saturation_factor: float) -> Any:
    """Multiply the saturation: 0 gives shades of grey."""
    _check_blend("adjust_saturation", img, saturation_factor)
    if not isinstance(img, Tensor):
        return _enhanced(img, "Color", saturation_factor)
    return img if img.shape[-3] == 1 else _blend(img, as_float(rgb_to_grayscale(img)), saturation_factor)


@changes_values
def adjust_sharpness(img: Any, sharpness_factor: float) -> Any:
    """Multiply the sharpness: 0 gives a slight blur of all but the outermost pixels."""
    _check_blend("adjust_sharpness", img, sharpness_factor)
    if not isinstance(img, Tensor):
        return _enhanced(img, "Sharpness", sharpness_factor)
    if min(img.shape[-2:]) < 3:
        return img
    blurred = img.clone()
    blurred[..., 1:-1, 1:-1] = _filtered(img, np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13)
    return _blend(img, as_float(blurred), sharpness_factor)


def _check_blend(name: str, img: Any, factor: float) -> None:
    _check_image(name, img)
    if not factor >= 0:
        raise ValueError(f"{name}: the factor must not be negative, got {factor}")


def _enhanced(picture: Any, quality: str, factor: float) -> Any:
    from PIL import ImageEnhance

    return getattr(ImageEnhance, quality)(picture).enhance(factor)


def _blend(img: Tensor, plainer: Tensor | float, factor: float) -> Tensor:
    return (factor * as_float(img) + (1 - factor) * plainer).clamp(0, white_of(img)).to(img.dtype)


# Colours and levels


@changes_values
def adjust_hue(img: Any, hue_factor: float) -> Any:
    """Turn the colour wheel by `hue_factor`, from -0.5 to 0.5 of a turn."""
    _check_image("adjust_hue", img)
    if not -0.5 <= hue_factor <= 0.5:
        raise ValueError(f"adjust_hue: hue_factor must be from -0.5 to 0.5, got {hue_factor}")
    if not isinstance(img, Tensor):
        if img.mode in ("1", "L", "F") or img.mode.startswith("I"):
            return img
        turned = (np.arange(256) + int(hue_factor * 255)) % 256
        return img.convert("HSV").point([*turned.tolist(), *range(256), *range(256)]).convert(img.mode)
    if img.shape[-3] == 1:
        return img
    if img.shape[-3] != 3:
        raise ShapeError(f"adjust_hue needs 1 or 3 channels, got shape {tuple(img.shape)}")

    # A turn keeps each pixel's largest and smallest channel. Hues are counted in sixths of the wheel, from red.
    white = white_of(img)
    red, green, blue = as_float(img).split(1, -3)
    top = red.maximum(green).maximum(blue)
    chroma = top - red.minimum(green).minimum(blue)
    hue = where(top == red, green - blue, where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma))
    hue = hue / where(chroma == 0, 1, chroma) + 6 * hue_factor
    distances = (((hue - primary + 3) % 6 - 3).abs() for primary in (0, 2, 4))
    result = cat([top - chroma * (distance - 1).clamp(0, 1) for distance in distances], -3)
    return result if img.dtype.is_floating_point else (result * ((white + 0.999) / white)).to(img.dtype)


@changes_values
def adjust_gamma(img: Any, gamma: float, gain: float = 1) -> Any:
    """`gain * img ** gamma`, on a scale from 0 to 1."""
    _check_blend("adjust_gamma", img, gamma)
    if not isinstance(img, Tensor):
        levels = (255.999 * gain * np.linspace(0, 1, 256) ** gamma).clip(0, 255).astype(int)
        return img.convert("RGB").point(levels.tolist() * 3).convert(img.mode)
    white = white_of(img)
    result = (gain * (as_float(img) / white) ** gamma).clamp(0, 1)
    return result if img.dtype.is_floating_point else (result * (white + 0.999)).to(img.dtype)


@changes_values
def invert(img: Any) -> Any:
    """The negative."""
    _check_image("invert", img)
    return white_of(img) - img if isinstance(img, Tensor) else _by_pillow("invert", img)


@changes_values
def solarize(img: Any, threshold: float) -> Any:
    """Invert the values that reach `threshold`."""
    _check_image("solarize", img)
    if not isinstance(img, Tensor):
        return _by_pillow("solarize", img, threshold)
    if threshold > white_of(img):
        raise ValueError(f"solarize: the threshold of a {img.dtype} image is at most {white_of(img)}, got {threshold}")
    return where(img >= threshold, invert(img), img)


@changes_values
def posterize(img: Any, bits: int) -> Any:
    """Keep the highest `bits` bits of each value, from 0 to 8 of them."""
    _check_image("posterize", img)
    if bits not in range(9):
        raise ValueError(f"posterize: bits must be a whole number from 0 to 8, got {bits}")
    if not isinstance(img, Tensor):
        return _by_pillow("posterize", img, bits)
    white, levels = int(white_of(img)), 2**bits
    if img.dtype.is_floating_point:
        return (img * levels).floor().clamp(0, levels - 1) / levels
    return img & (white - (white >> bits))


@changes_values
def autocontrast(img: Any) -> Any:
    """Stretch each channel, so that its darkest value becomes black and its lightest white."""
    _check_image("autocontrast", img)
    if not isinstance(img, Tensor):
        return _by_pillow("autocontrast", img)
    white, values = white_of(img), as_float(img)
    low, high = values.amin((-2, -1), keepdim=True), values.amax((-2, -1), keepdim=True)
    stretched = (values - low) * (white / where(high == low, 1, high - low))
    return where(high == low, values, stretched).clamp(0, white).to(img.dtype)


@changes_values
def equalize(img: Any) -> Any:
    """Spread each channel over 256 levels, so that they are about equally common."""
    from PIL.Image import fromarray

    _check_image("equalize", img)
    if not isinstance(img, Tensor):
        return _by_pillow("equalize", img)
    planes = np.array(to_dtype(img, uint8, scale=True).numpy(force=True)).reshape(-1, *img.shape[-2:])
    for plane in planes:
        plane[...] = _by_pillow("equalize", fromarray(plane))
    levels = from_numpy(planes).reshape(img.shape).to(img.device)
    if img.dtype.is_floating_point:
        return to_dtype(levels, float32, scale=True).to(img.dtype)
    return levels.to(img.dtype) * ((white_of(img) + 1) // 256)


@changes_values
def gaussian_blur(img: Any, kernel_size: int | Sequence[int], sigma: float | Sequence[float] | None = None) -> Any:
    """Blur, with the edges reflected. `kernel_size` and `sigma` are one number, or one along x and one along y."""
    _check_image("gaussian_blur", img)
    sizes = np.ravel(kernel_size)
    sigmas = 0.15 * sizes + 0.35 if sigma is None else np.ravel(sigma)
    if len(sizes) not in (1, 2) or (sizes < 0).any() or (sizes % 2 != 1).any():
        raise ValueError(f"gaussian_blur: kernel_size must be one or two positive odd numbers, got {kernel_size}")
    if len(sigmas) not in (1, 2) or not (sigmas > 0).all():
        raise ValueError(f"gaussian_blur: sigma must be one or two positive numbers, got {sigma}")
    if not isinstance(img, Tensor):
        blurred = gaussian_blur(pil_to_tensor(img), kernel_size, sigma).numpy()
        return to_pil_image(blurred.transpose(1, 2, 0).astype(np.asarray(img).dtype), img.mode)

    reaches = np.resize(sizes, 2).astype(int) // 2
    values = pad(as_float(img), reaches.tolist(), padding_mode="reflect")
    for reach, spread, shape in zip(reaches, np.resize(sigmas, 2), [(1, -1), (-1, 1)], strict=True):
        bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / spread) ** 2)
        values = _filtered(values, (bell / bell.sum()).reshape(shape))
    return rounded_like(img, values)


def _filtered(img: Tensor, weights: np.ndarray) -> Tensor:
    """Each channel convolved with `weights` (rows, columns), with no padding."""
    planes = as_float(img).reshape(-1, 1, *img.shape[-2:])
    result = conv2d(planes, tensor_like(planes, weights[None, None]))
    return rounded_like(img, result).reshape(*img.shape[:-2], *result.shape[-2:])


def _by_pillow(name: str, picture: Any, *args: Any) -> Any:
    from PIL import ImageOps

    return getattr(ImageOps, name)(picture, *args)


def _check_image(name: str, img: Any) -> None:
    if isinstance(img, Tensor):
        check_tensor(name, img)
    else:
        check_picture(img)
