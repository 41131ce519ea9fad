"""A field that is not supported is refused exactly when its value asks for something."""

import pytest

from aioinfer.api.chat import ChatRequest
from aioinfer.errors import RequestError
from aioinfer.http.core.body import decode

BODY = b'{"messages": [{"role": "user", "content": "Hi"}], %b}'


async def test_empty_web_search_options_ask_for_a_search():
    with pytest.raises(RequestError, match="`web_search_options` is not supported"):
        await decode(BODY % b'"web_search_options": {}', ChatRequest)


@pytest.mark.parametrize("field", [b'"web_search_options": null', b'"vllm_xargs": {}'])
async def test_a_value_that_asks_for_nothing_is_accepted(field):
    assert (await decode(BODY % field, ChatRequest)).messages
