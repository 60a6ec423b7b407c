"""Read datasets, and convert their rows to prompts."""

from typing import TYPE_CHECKING

from plainrl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from plainrl.data.chat_format import ChatFormat
    from plainrl.data.messages import get_prompt_text
    from plainrl.data.prompt import Prompt
    from plainrl.data.source import DataSource

__all__ = ["ChatFormat", "DataSource", "Prompt", "get_prompt_text"]

if not TYPE_CHECKING:
    __getattr__ = create_lazy_getattr(__name__)
