"""What the model is shown of a tool's result."""

import json

import pytest

from gym_core import tool_results


@pytest.mark.parametrize("text", ['{"image": ', '{"_gym_parts": [', '{"_gym_parts":[{"type":"input_image"}]}'])
def test_text_that_only_looks_like_images_stays_as_it_is(text):
    assert tool_results.output_of(tool_results.from_json(text)) == text


def test_a_package_that_was_cut_short_is_read_as_text():
    packed = tool_results.from_json('{"type": "image", "mimeType": "image/png", "data": "AAAA"}')
    assert tool_results.output_of(packed[:-5]) == packed[:-5]


def test_an_image_that_is_given_by_its_address_is_shown_as_an_image():
    result = tool_results.from_json(json.dumps(["A cat:", {"type": "image", "source": {"type": "url", "url": "cat"}}]))
    assert tool_results.output_of(result) == [
        {"type": "input_text", "text": "A cat:"},
        {"type": "input_image", "image_url": "cat", "detail": "auto"},
    ]


def test_the_model_is_told_of_mcp_content_that_it_cannot_be_shown():
    content = [{"type": "resource_link", "uri": "file:///a.txt"}, {"type": "audio", "data": "AAAA"}]
    assert tool_results.from_mcp(content, None) == "[a link to file:///a.txt]\n[audio content, which cannot be shown]"


def test_structured_mcp_content_is_shown_only_where_there_is_no_other():
    assert tool_results.from_mcp([], {"sum": 3}) == '{"sum":3}'
    assert tool_results.from_mcp([{"type": "text", "text": "Three."}], {"sum": 3}) == "Three."
