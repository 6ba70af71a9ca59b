//! The format that each matrix takes in llama.cpp's `_M` mixes, as `llama-quantize` chooses it for a dense model.

use super::{Config, TensorKind, TensorSpec};
use crate::quant::Format;

/// `most` is the format that the mix is named after.
pub fn format_in_mix(most: Format, config: &Config, spec: &TensorSpec) -> Format {
    use TensorKind::{AttentionOut, DeltaQkv, Down, FusedDown, Value};
    if spec.key() == config.head() {
        return if config.hidden.is_multiple_of(Format::BLOCK) { Format::Q6K } else { Format::Q8K };
    }
    let (layer, layers) = (spec.layer.unwrap_or(0), config.layers.len());
    // The first and the last eighth of the layers, and every third one between.
    let gets_more_bits = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
    match (most, spec.kind) {
        (Format::Q3K, Value | DeltaQkv) if layer < 2 => Format::Q5K,
        (Format::Q3K, Down | FusedDown) if layer < layers / 16 => Format::Q5K,
        (Format::Q3K, Value | DeltaQkv | AttentionOut | Down | FusedDown) => Format::Q4K,
        (_, Value | DeltaQkv | Down | FusedDown) if gets_more_bits => Format::Q6K,
        _ => most,
    }
}

#[test]
fn the_mixes_are_those_of_llama_quantize() {
    let bits = |shape: &str, most, kind| {
        let config = Config::read(format!("bench/{shape}.json").as_ref()).unwrap();
        let specs = super::Layout::model(&config).tensors;
        let of_kind = specs.iter().filter(|spec| spec.kind == kind);
        of_kind.map(|spec| format_in_mix(most, &config, spec).bits().to_string()).collect::<String>()
    };
    for (most, kind, expected) in [
        (Format::Q4K, TensorKind::Value, "666644644644644644644644644644666666"),
        (Format::Q5K, TensorKind::Down, "666655655655655655655655655655666666"),
        (Format::Q3K, TensorKind::Value, "554444444444444444444444444444444444"),
        (Format::Q3K, TensorKind::Down, "554444444444444444444444444444444444"),
        (Format::Q3K, TensorKind::AttentionOut, &"4".repeat(36)),
        (Format::Q4K, TensorKind::AttentionOut, &"4".repeat(36)),
        (Format::Q3K, TensorKind::Key, &"3".repeat(36)),
        (Format::Q4K, TensorKind::Embedding, "4"),
        (Format::Q4K, TensorKind::Head, "6"),
    ] {
        assert_eq!(bits("qwen3-8b", most, kind), expected, "{most}, {kind:?}");
    }
    assert_eq!(bits("qwen3.5-0.8b", Format::Q4K, TensorKind::DeltaQkv), "666464644446464666");
    assert_eq!(bits("qwen3.5-0.8b", Format::Q3K, TensorKind::DeltaQkv), "554444444444444444");
}
