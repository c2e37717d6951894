"""The plugin on TensorRT-RTX's real plugin classes. tests/build/test_tensorrt_graphs.py runs it inside a network."""

from unittest.mock import Mock

import pytest

from speechrt.backends.tensorrt_plugin import attention_plugin, supports_plugins

trt = pytest.importorskip("tensorrt_rtx")


def described(dtype, layout=trt.TensorFormat.LINEAR):
    tensor = trt.DynamicPluginTensorDesc()
    tensor.desc.type, tensor.desc.format = dtype, layout
    return tensor


def test_the_registry_makes_the_same_plugin_from_its_serialized_fields():
    plugin = attention_plugin(trt, 17)
    creator = trt.get_plugin_registry().get_creator(plugin.plugin_name, plugin.plugin_version, plugin.plugin_namespace)
    loaded = creator.create_plugin(creator.name, plugin.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
    assert loaded is not plugin and loaded.attach_to_context(None).layer == 17
    assert [field.name for field in creator.field_names] == ["layer"]
    assert not supports_plugins(trt)


def test_it_takes_promoted_keys_beside_fp16_values_and_only_plain_layouts():
    plugin, half, full = attention_plugin(trt, 0), described(trt.float16), described(trt.float32)
    assert all(plugin.supports_format_combination(position, [full, half, half], 2) for position in range(3))
    assert not plugin.supports_format_combination(2, [full, half, full], 2)
    assert not plugin.supports_format_combination(0, [described(trt.float16, trt.TensorFormat.CHW2), half, half], 2)
    assert not plugin.supports_format_combination(0, [described(trt.int8), half, half], 2)
    assert plugin.get_output_data_types([trt.float32, trt.float16]) == [trt.float16]
    assert list(map(len, plugin.get_output_shapes([trt.DimsExprs(2), trt.DimsExprs(3)], [], None))) == [3]


def test_it_touches_no_memory_while_the_builder_times_it(monkeypatch):
    monkeypatch.setattr("speechrt.backends.tensorrt_plugin._tensor_at", viewed := Mock())
    layout = trt.PluginTensorDesc()
    layout.dims, layout.type = (1, 1, 4), trt.float16
    attention_plugin(trt, 0).enqueue([layout, layout], [layout], [0, 0], [0], 0, 0)
    assert not viewed.called
