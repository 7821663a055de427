"""The names in a run's folder. Stored goldens use them, so they never change."""

FORMAT = 1
META = "meta.json"
INPUT_TOKENS = "input_tokens"
OUTPUT_TOKENS = "output_tokens"
LOG_PROBS = "log_probs"
CUM_LOG_PROBS = "cum_log_probs"
CONTEXT_LOGITS = "logits_context"
GENERATION_LOGITS = "logits_generation"

VALUE_FILES = (LOG_PROBS, CUM_LOG_PROBS, CONTEXT_LOGITS, GENERATION_LOGITS)
ARRAY_FILES = tuple(f"{name}.npy" for name in (INPUT_TOKENS, OUTPUT_TOKENS, *VALUE_FILES))

# The keys of meta.json that describe the arrays, beside the settings.
LAYOUT_KEYS = ("format", "beam_width", "request_ids", "input_lengths", "output_lengths")
# Present only where the beams are copies of a greedy output. Without it, they are a search's.
COPIES = "beams_are_copies"
