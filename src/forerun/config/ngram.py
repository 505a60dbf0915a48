"""The options of drafting without weights."""

from typing import Literal

from pydantic import Field

from forerun.config.decoding import DecodingConfig, DraftLen


class NGramDecodingConfig(DecodingConfig):
    """Drafts by looking the latest tokens up in the request's own text. It needs no weights."""

    decoding_type: Literal["NGram"] = "NGram"
    max_draft_len: DraftLen = 7
    max_matching_ngram_size: int = Field(default=8, ge=1, le=64)
