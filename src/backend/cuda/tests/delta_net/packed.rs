//! The chunked scan over packed rows, forward and backward.

use std::collections::BTreeMap;

use candle_core::Var;

use super::super::flat;
use super::super::rig::POISON;
use super::reference::Memory;
use super::*;
use crate::backend::cuda::ops::{Chunked, DeltaNet, DeltaPass, DeltaRows, DeltaScratch};
use crate::backend::cuda::runtime::Carver;
use crate::backend::cuda::waves::Waves;
use crate::backend::{Packed, SharedPrompt};
use crate::sequence::Sequence;

/// Prefixes and answers on both sides of a chunk's edge, shorter than the convolution's window, and empty.
fn packed() -> Packed {
    let groups: [(usize, &[usize]); 4] = [(65, &[130, 1, 2, 63]), (2, &[64]), (0, &[5]), (64, &[3, 65])];
    let answers = groups.map(|(_, answers)| Vec::from_iter(answers.iter().map(|&len| Sequence::of(&vec![0; len]))));
    let group = |at: usize| SharedPrompt { prompt: &[0; 66][..=groups[at].0], sequences: answers[at].iter().collect() };
    Packed::new(&[0, 1, 2, 3].map(group))
}

struct Outcome {
    gated: Vec<f32>,
    d_projected: Vec<f32>,
    d_weights: DeltaVectors<Vec<f32>>,
}

fn inputs(rows: usize) -> [Vec<f32>; 2] {
    [noise(4, rows * SPEC.projected_width(), 1.0), noise(5, rows * SPEC.value_width(), 1.0)]
}

fn on_gpu(rig: &Rig, packed: &Packed, [projected, d_gated]: &[Vec<f32>; 2], slots: usize) -> Outcome {
    let (gpu, count, kernels) = (&rig.gpu, packed.rows(), DeltaNet::new(&rig.compiler, SPEC, EPS));
    let carve = |carver: &mut Carver| {
        let rows = DeltaRows::carve(carver, SPEC, count, SPEC.projected_width());
        (rows, DeltaScratch::carve(carver, SPEC, slots, count), Chunked::carve(carver, count))
    };
    let (rows, scratch, room) = carve(&mut Carver::new(rig.put(&vec![POISON; Carver::measure(carve)])));
    let chunked = room.upload(gpu, Waves::new(&packed.segments, slots)).unwrap();
    gpu.copy(rig.put_half(projected), rows.projected).unwrap();
    let pass = DeltaPass { chunked: &chunked, weights: weights().map(|values| rig.put(&values)), rows };
    kernels.forward(gpu, pass, scratch).unwrap();
    let (gated, d_weights) = (rig.get_half(rows.gated), weights().map(|values| rig.put(&vec![0.0; values.len()])));
    kernels.backward(gpu, pass, rig.put_half(d_gated), scratch, d_weights.map(Some)).unwrap();
    Outcome { gated, d_projected: rig.get_half(rows.projected), d_weights: d_weights.map(|buffer| rig.get(buffer)) }
}

fn by_definition(packed: &Packed, [projected, d_gated]: &[Vec<f32>; 2]) -> candle_core::Result<Outcome> {
    let variable = |values: &[f32]| Var::from_tensor(&tensor(values)).unwrap().as_tensor().clone();
    let (projected, weights) = (variable(projected), weights().map(|values| variable(&values)));
    let (rows, mut outputs) = (projected.reshape((packed.rows(), ()))?, Vec::new());
    let mut memories = BTreeMap::from([(None, Memory::empty())]);
    for segment in packed.segments.iter().filter(|segment| !segment.rows.is_empty()) {
        let mut memory = memories[&segment.prefix.clone().last()].clone();
        outputs.push(memory.feed(&rows.narrow(0, segment.rows.start, segment.rows.len())?, &weights)?);
        memories.insert(segment.rows.clone().last(), memory);
    }
    let gated = Tensor::cat(&outputs, 0)?.flatten_all()?;
    let gradients = (&gated * tensor(d_gated))?.sum_all()?.backward()?;
    let gradient = |of: Tensor| flat(gradients.get(&of).unwrap());
    Ok(Outcome { gated: flat(&gated), d_projected: gradient(projected), d_weights: weights.map(gradient) })
}

#[test]
#[ignore = "needs a GPU"]
fn outputs_and_gradients_follow_the_recurrence() {
    let (packed, checks, heads) = (packed(), Checks::default(), SPEC.value_heads);
    let inputs = inputs(packed.rows());
    // Autograd recurses once for each operation on a state.
    let deep = std::thread::Builder::new().stack_size(64 << 20);
    let expected = std::thread::scope(|scope| {
        deep.spawn_scoped(scope, || by_definition(&packed, &inputs).unwrap()).unwrap().join().unwrap()
    });
    // With three slots there are three waves, and the first group's answers take two rounds.
    for (rig, slots) in Rig::each_in_both_precisions().iter().zip([3, 16, 16, 3]) {
        let actual = on_gpu(rig, &packed, &inputs, slots);
        let (forward, backward) = (tolerance(rig, FORWARD_ROUNDINGS), tolerance(rig, 2.0 * FORWARD_ROUNDINGS));
        close_by_head(&checks, &format!("{rig}: output"), [&actual.gated, &expected.gated], [heads, DIM], forward);
        let parts = [("q", SPEC.key_heads, DIM), ("k", SPEC.key_heads, DIM), ("v", heads, DIM), ("z", heads, DIM)];
        let mut first = 0;
        for (name, heads, width) in parts.into_iter().chain([("b", heads, 1), ("a", heads, 1)]) {
            let [actual, expected] = [&actual, &expected].map(|outcome| {
                let rows = outcome.d_projected.chunks(SPEC.projected_width());
                Vec::from_iter(rows.flat_map(|row| &row[first..][..heads * width]).copied())
            });
            close_by_head(&checks, &format!("{rig}: d_{name}"), [&actual, &expected], [heads, width], backward);
            first += heads * width;
        }
        checks.close(format!("{rig}: d_conv"), &actual.d_weights.conv, &expected.d_weights.conv, backward);
        checks.close(format!("{rig}: d_decay"), &actual.d_weights.decay, &expected.d_weights.decay, backward);
        checks.close(format!("{rig}: d_norm"), &actual.d_weights.norm, &expected.d_weights.norm, backward);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn one_answer_changes_no_bit_of_another_and_gradients_only_of_its_prefix() {
    let (packed, checks) = (packed(), Checks::default());
    let (inputs, answer) = (inputs(packed.rows()), &packed.segments[6]);
    let (in_width, out_width) = (SPEC.projected_width(), SPEC.value_width());
    let mut changed = inputs.clone();
    changed[0][answer.rows.start * in_width..answer.rows.end * in_width].iter_mut().for_each(|value| *value *= -2.0);
    let differing = |before: &[f32], after: &[f32], width| {
        Vec::from_iter((0..packed.rows()).filter(|row| before[row * width..][..width] != after[row * width..][..width]))
    };
    for rig in Rig::each() {
        let [before, after] = [&inputs, &changed].map(|inputs| on_gpu(&rig, &packed, inputs, 16));
        let (own, with_prefix) = (answer.rows.clone(), answer.prefix.clone().chain(answer.rows.clone()));
        checks.equal("outputs", &differing(&before.gated, &after.gated, out_width), &Vec::from_iter(own));
        let gradients = differing(&before.d_projected, &after.d_projected, in_width);
        checks.equal("gradients", &gradients, &Vec::from_iter(with_prefix));
    }
}
