"""What each type of layer has, as the Python bindings name it."""

_WINDOW = "stride_nd pre_padding post_padding padding_mode"
_CONVOLUTION = f"{_WINDOW} kernel_size_nd num_output_maps dilation_nd num_groups"

#: For each layer type that has any: its class in the bindings, and its attributes.
ATTRIBUTES = {
    "ACTIVATION": ("IActivationLayer", "type alpha beta"),
    "ASSERTION": ("IAssertionLayer", "message"),
    "ATTENTION_INPUT": ("IAttentionInputLayer", ""),
    "CONCATENATION": ("IConcatenationLayer", "axis"),
    "CONDITION": ("IConditionLayer", ""),
    "CONDITIONAL_INPUT": ("IIfConditionalInputLayer", ""),
    "CONDITIONAL_OUTPUT": ("IIfConditionalOutputLayer", ""),
    "CONSTANT": ("IConstantLayer", "shape"),
    "CONVOLUTION": ("IConvolutionLayer", _CONVOLUTION),
    "CUMULATIVE": ("ICumulativeLayer", "op exclusive reverse"),
    "DECONVOLUTION": ("IDeconvolutionLayer", _CONVOLUTION),
    "DEQUANTIZE": ("IDequantizeLayer", "axis block_shape"),
    "EINSUM": ("IEinsumLayer", "equation"),
    "ELEMENTWISE": ("IElementWiseLayer", "op"),
    "FILL": ("IFillLayer", "operation shape alpha beta"),
    "GATHER": ("IGatherLayer", "mode axis num_elementwise_dims"),
    "GRID_SAMPLE": ("IGridSampleLayer", "interpolation_mode align_corners sample_mode"),
    "ITERATOR": ("IIteratorLayer", "axis reverse"),
    "KV_CACHE_UPDATE": ("IKVCacheUpdateLayer", "cache_mode update_form"),
    "LOOP_OUTPUT": ("ILoopOutputLayer", "kind axis"),
    "LRN": ("ILRNLayer", "window_size alpha beta k"),
    "MATRIX_MULTIPLY": ("IMatrixMultiplyLayer", "op0 op1"),
    "NMS": ("INMSLayer", "bounding_box_format topk_box_limit"),
    "NORMALIZATION": ("INormalizationLayer", "axes epsilon num_groups is_v2"),
    "ONE_HOT": ("IOneHotLayer", "axis"),
    "PADDING": ("IPaddingLayer", "pre_padding_nd post_padding_nd"),
    "POOLING": (
        "IPoolingLayer",
        f"{_WINDOW} type window_size_nd blend_factor average_count_excludes_padding",
    ),
    "QUANTIZE": ("IQuantizeLayer", "axis block_shape"),
    "RECURRENCE": ("IRecurrenceLayer", ""),
    "REDUCE": ("IReduceLayer", "op axes keep_dims"),
    "RESIZE": (
        "IResizeLayer",
        "shape resize_mode coordinate_transformation selector_for_single_pixel nearest_rounding "
        "cubic_coeff exclude_outside",
    ),
    "REVERSE_SEQUENCE": ("IReverseSequenceLayer", "batch_axis sequence_axis"),
    "ROTARY_EMBEDDING": ("IRotaryEmbeddingLayer", "interleaved rotary_embedding_dim"),
    "SCALE": ("IScaleLayer", "mode channel_axis"),
    "SCATTER": ("IScatterLayer", "mode axis"),
    "SHUFFLE": ("IShuffleLayer", "first_transpose reshape_dims second_transpose zero_is_placeholder"),
    "SLICE": ("ISliceLayer", "mode start shape stride axes"),
    "SOFTMAX": ("ISoftMaxLayer", "axes"),
    "TOPK": ("ITopKLayer", "op k axes"),
    "TRIP_LIMIT": ("ITripLimitLayer", "kind"),
    "UNARY": ("IUnaryLayer", "op"),
}

#: Attributes that the input of this index replaces. Reading one of them then logs an error.
REPLACED = {
    "FILL": {"shape": 0, "alpha": 1, "beta": 2},
    "RESIZE": {"shape": 1},
    "SHUFFLE": {"reshape_dims": 1},
    "SLICE": {"start": 1, "shape": 2, "stride": 3, "axes": 5},
    "TOPK": {"k": 1},
}

WEIGHTS = {
    "CONSTANT": ("weights",),
    "CONVOLUTION": ("kernel", "bias"),
    "DECONVOLUTION": ("kernel", "bias"),
    "SCALE": ("shift", "scale", "power"),
}

REGIONS = dict.fromkeys(("TRIP_LIMIT", "RECURRENCE", "ITERATOR", "LOOP_OUTPUT"), "loop")
REGIONS |= dict.fromkeys(("CONDITION", "CONDITIONAL_INPUT", "CONDITIONAL_OUTPUT"), "conditional")
