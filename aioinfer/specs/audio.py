"""How the speech models measure sound, which the engine and the ranks must agree on."""

SAMPLE_RATE = 16_000
HOP_SAMPLES = 160
"""The samples from one frame of a spectrogram to the next."""
WHISPER_TOKEN_SAMPLES = 2 * HOP_SAMPLES
"""The samples in one token of Whisper's encoder, and between two of its timestamps."""
