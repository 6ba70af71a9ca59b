//! The tiny model of each family that `checks/make_fixtures.py` describes in `tests/fixtures/families`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;

use crate::random;

pub fn path(name: &str) -> PathBuf {
    Path::new("tests/fixtures/families").join(name)
}

/// The twin of `weights` in `checks/make_fixtures.py`.
fn weights(seed: u64, name: &str, shape: &[usize]) -> Vec<f32> {
    let elements = shape.iter().product::<usize>() as u64;
    let centred = (0..elements).map(|index| (random::draw(seed, index) >> 56) as f32 - 128.0);
    let (mean, divisor) = match name {
        _ if name.ends_with("norm.weight") => (1.0, 256.0),
        _ if name.ends_with("A_log") => (-2.0, 32.0),
        _ => (0.0, 512.0),
    };
    centred.map(|value| mean + value / divisor).collect()
}

/// As a Hugging Face folder.
pub fn write_model(name: &str) -> TempDir {
    let (fixture, temporary) = (path(name), TempDir::new().unwrap());
    let folder = temporary.path();
    let shapes: BTreeMap<String, Vec<usize>> =
        serde_json::from_slice(&fs::read(fixture.join("tensors.json")).unwrap()).unwrap();
    let values: Vec<_> = shapes.iter().zip(0..).map(|((name, shape), seed)| weights(seed, name, shape)).collect();
    let tensors = shapes.iter().zip(&values).map(|((name, shape), values)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    fs::write(folder.join("model.safetensors"), safetensors::serialize(tensors, None).unwrap()).unwrap();
    fs::copy(fixture.join("config.json"), folder.join("config.json")).unwrap();
    let tokenizer = json!({"model": {"type": "WordLevel", "vocab": {"<unk>": 0}, "unk_token": "<unk>"}});
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    temporary
}
