"""Trains the vocoder's pitch predictor, and its convolutions on the true phase of the fundamental."""

from __future__ import annotations

from random import Random

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, pad, smooth_l1_loss

from speechrt.layers.conv_state import CausalConv, ConvState
from speechrt.models.cosyvoice.vocoder.hift import Hift
from speechrt.models.cosyvoice.vocoder.source import F0_LOOKAHEAD_FRAMES, Excitation
from training import description
from training.data import features
from training.loop import Run
from training.networks.source import set_source

_ROWS, _FRAMES = 32, 32
_MEL_MEAN, _MEL_SPREAD = -5.0, 2.5
_HZ_MEAN, _HZ_SPREAD = 170.0, 50.0
#: Below this frequency the loss compares phases too.
_COHERENT_HZ = 2500
_BUZZ_BANDS = 12
_PITCH_STEP_SHARE = 0.3


def decode(hift: Hift, mel: Tensor, source: Tensor) -> Tensor:
    """Computes `Hift.forward` for whole utterances, with FFTs for the two transforms that are most of its cost."""
    config, rows = hift.config, len(mel)
    window = torch.hann_window(config.fft_size)
    conv_state = ConvState(None, torch.zeros(rows, dtype=torch.long))
    spectrum = torch.stft(source, config.fft_size, config.hop, window=window, return_complex=True)
    spectrum = torch.cat([spectrum.real, spectrum.imag], 1)
    x = hift.first(mel)
    for level in hift.levels:
        x = level(leaky_relu(x, config.slope), spectrum, torch.ones(rows, dtype=torch.bool), conv_state)
    log_magnitude, angle = hift.last.after(conv_state, leaky_relu(x), 1).chunk(2, 1)
    # The first clamp changes no result, but an infinite exponential would make the gradient NaN.
    magnitude, phase = log_magnitude.clamp(max=10).exp().clamp(max=100), angle.sin()
    columns = torch.complex(magnitude * phase.cos(), magnitude * phase.sin())
    early, late = (torch.fft.irfft(columns.mT) * window).chunk(2, 2)
    return ((late[:, :-1] + early[:, 1:]) / window.square().view(2, -1).sum(0)).flatten(1)


def train(run: Run) -> dict[str, Tensor]:
    model_config = description.read(run.work)
    config = model_config.vocoder
    recordings = features.read(run.work)
    excitation, hift = Excitation(config, model_config.sample_rate), Hift(config)
    for name, parameter in hift.named_parameters():
        if name.endswith("alpha"):
            nn.init.ones_(parameter)
    set_source(excitation, hift)
    # Only the newest of the last convolution's taps is trained; the rest stay zero.
    last, hift.last = hift.last, CausalConv(hift.last.in_channels, hift.last.out_channels, 1)
    with torch.no_grad():
        hift.last.weight.mul_(0.2)
        hift.last.get_parameter("bias").zero_()[: config.fft_size // 2 + 1] = -1
        hift.get_parameter("levels.0.up.bias").add_(0.5)

    def crops(random: Random) -> list[tuple[int, slice]]:
        voices = [row % len(recordings) for row in range(_ROWS)]
        starts = [random.randrange(len(recordings[voice].mel) - _FRAMES) for voice in voices]
        return [(voice, slice(start, start + _FRAMES)) for voice, start in zip(voices, starts, strict=True)]

    def mel_of(rows: list[tuple[int, slice]], lookahead: int) -> Tensor:
        """Returns normalised mel that ends in zeros as an utterance does. Blur and noise mimic the flow's errors."""
        mel = torch.stack([recordings[voice].mel[frames].T for voice, frames in rows])
        blur, noise = torch.rand(2, _ROWS, 1, 1) ** 2
        blurred = nn.functional.avg_pool2d(mel, 3, 1, 1, count_include_pad=False)
        mel = mel.lerp(blurred, 0.7 * blur) + 0.3 * noise * torch.randn_like(mel)
        return (pad(mel, (0, lookahead)) - _MEL_MEAN) / _MEL_SPREAD

    def pitch_losses(random: Random) -> dict[str, Tensor]:
        rows = crops(random)
        hz = torch.stack([recordings[voice].hz[frames] for voice, frames in rows])
        voiced = torch.stack([recordings[voice].voiced[frames] for voice, frames in rows])
        conv_state = ConvState(None, torch.zeros(_ROWS, dtype=torch.long))
        predicted = excitation.f0(mel_of(rows, F0_LOOKAHEAD_FRAMES), conv_state)
        errors = smooth_l1_loss(predicted, hz.float() / _HZ_SPREAD, reduction="none", beta=0.02)
        return {"pitch": (errors * (0.03 + voiced)).mean()}

    excitation.with_float64_f0().mix.requires_grad_(False)
    nn.init.constant_(excitation.pitch.bias, _HZ_MEAN / _HZ_SPREAD)
    sources = [_source(excitation, recording.hz) for recording in recordings]

    def wave_losses(random: Random) -> dict[str, Tensor]:
        rows = crops(random)
        source = torch.stack([sources[voice][frames].flatten() for voice, frames in rows])
        wanted = [recordings[voice].samples.view(-1, config.frame_samples)[frames].flatten() for voice, frames in rows]
        generated = decode(hift, mel_of(rows, config.lookahead_frames), source)
        losses = _spectral_losses(generated, torch.stack(wanted), model_config.sample_rate, random)
        return losses | {"buzz": _buzz(generated, config.frame_samples, random)}

    run.fit(hift, wave_losses, 3e-3, adam_only=("last",))
    run.sub_run("pitch", _PITCH_STEP_SHARE).fit(excitation, pitch_losses, 2e-3, adam_only=("pitch",))

    with torch.no_grad():
        for conv in (hift.first, excitation.ahead):
            conv.weight /= _MEL_SPREAD
            conv.get_parameter("bias").sub_(_MEL_MEAN * conv.weight.sum((1, 2)))
        for parameter in excitation.pitch.parameters():
            parameter.mul_(_HZ_SPREAD)
        hift.last.weight = nn.Parameter(pad(hift.last.weight, (last.kernel_size[0] - 1, 0)))
    return nn.ModuleDict({"excitation": excitation, "hift": hift}).state_dict()


@torch.no_grad()
def _source(excitation: Excitation, hz: Tensor) -> Tensor:
    """Returns the source signal of a pitch track, [frames, frame_samples].

    It is computed in pieces. Each starts from its phase less whole turns, since float32 could not hold the full phase.
    """
    config = excitation.config
    piece = 200
    turns = pad(hz.cumsum(0), (1, 0)) * config.frame_samples / excitation.sample_rate % 1
    orders = torch.arange(1, config.harmonics + 1) / config.frame_samples
    pieces = [
        excitation(hz[None, start : start + piece].float(), turns[start] * orders[None], torch.tensor([start]))[0][0]
        for start in range(0, len(hz), piece)
    ]
    return torch.cat(pieces).view(len(hz), -1)


def _spectral_losses(generated: Tensor, wanted: Tensor, rate: int, random: Random) -> dict[str, Tensor]:
    """Compares spectra at a short and a long window. Windows start anywhere, so no error can hide between them."""
    losses = {}
    for name, size in (("short", random.choice((240, 384))), ("long", random.choice((768, 1024, 1536)))):
        start = random.randrange(size)
        (ours, our_log), (theirs, their_log) = (_spectrum(x[:, start:], size) for x in (generated, wanted))
        # Magnitudes are raised to the power of 0.3, which is about how loudness is heard.
        errors = ((0.15 * our_log).exp() - (0.15 * their_log).exp()).square()
        losses[name] = 30 * (errors / (1 + torch.fft.rfftfreq(size, 1 / rate) / 1500)).mean()
        low = _COHERENT_HZ * size // rate
        ours, theirs = (
            x[:, :, :low] * (-0.25 * log[:, :, :low, None]).exp() for x, log in ((ours, our_log), (theirs, their_log))
        )
        losses[f"{name} phase"] = 1.5 * (ours - theirs).square().mean()
    return losses


def _buzz(generated: Tensor, frame_samples: int, random: Random) -> Tensor:
    """Penalises frames that repeat the one before, by band. Repeating fits magnitudes most easily, and it buzzes."""
    spectrum, log = _spectrum(generated[:, random.randrange(frame_samples) :], frame_samples)
    unit = (spectrum * (-0.5 * log[..., None]).exp())[:, :, 1:]
    alike = (unit[:, 1:] * unit[:, :-1]).mean(1).view(len(generated), _BUZZ_BANDS, -1).mean(2)
    return 2 * alike.square().mean()


def _spectrum(samples: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns the spectrum of windows that do not overlap, [rows, windows, bins, 2], and the log of its power."""
    frames = samples[:, : samples.shape[1] // size * size].unflatten(1, (-1, size))
    spectrum = torch.view_as_real(torch.fft.rfft(frames * (torch.hann_window(size) * (512 / size) ** 0.5)))
    real, imaginary = spectrum.unbind(3)
    return spectrum, (real * real + imaginary * imaginary + 1e-6).log()
