//! Weigh: from rewards to what each token counts for. docs/maths.md has the formulas.

use super::batch::{Group, Sample};
use super::minibatch::{Minibatch, Weighted, WeightedPrompt};
use super::statistics::{deviation, mean};
use crate::recipe::{LossKind, Recipe, Scale};
use crate::sequence::Sequence;

/// Sets each sample's advantage, and splits the groups among the step's updates.
pub fn weigh<'a>(groups: &'a mut [Group], recipe: &Recipe) -> Vec<Minibatch<'a>> {
    let settings = &recipe.loss;
    assign_advantages(groups, settings.scale());
    groups.chunks(groups.len() / settings.updates).map(|groups| minibatch(groups, recipe)).collect()
}

fn assign_advantages(groups: &mut [Group], scale: Scale) {
    let batch_deviation = deviation(groups.iter().flat_map(Group::rewards));
    // The mean of equal rewards can round to another number, so such a group keeps its exact zeros.
    for group in groups.iter_mut().filter(|group| group.has_signal()) {
        let baseline = mean(group.rewards()).unwrap_or_default();
        let spread = match scale {
            Scale::Group => deviation(group.rewards()) + 1e-6,
            Scale::Batch => batch_deviation + 1e-6,
            Scale::None => 1.0,
        };
        for sample in &mut group.samples {
            sample.advantage = sample.reward.map_or(0.0, |reward| (reward - baseline) / spread);
        }
    }
}

fn minibatch<'a>(groups: &'a [Group], recipe: &Recipe) -> Minibatch<'a> {
    let settings = &recipe.loss;
    let samples = || groups.iter().flat_map(|group| &group.samples);
    let counts = |sample: &&Sample| sample.reward.is_some() && !(settings.mask_truncated && sample.answer.truncated);
    let has_gradient = |sample: &&Sample| sample.advantage != 0.0 || settings.kl > 0.0 || recipe.teacher.is_some();
    let answers = samples().count();
    let tokens = samples().filter(counts).map(Sample::tokens).sum();

    let weighted = |sample: &Sample, sequence: &'a Sequence| {
        let divisor = match settings.kind {
            LossKind::Dapo | LossKind::Cispo => tokens,
            LossKind::Grpo | LossKind::Gspo => answers * sample.tokens(),
            LossKind::DrGrpo => answers * recipe.rollout.max_tokens,
        };
        Weighted { sequence, advantages: vec![sample.advantage; sequence.sampled_tokens()], divisor: divisor as f64 }
    };
    // An agent writes its own prompts, so a group's episodes may have several.
    let prompts = groups.iter().flat_map(|group| {
        let mut prompts = vec![WeightedPrompt { prompt: &group.prompt, sequences: Vec::new() }];
        for sample in group.samples.iter().filter(counts).filter(has_gradient) {
            for (prompt, sequence) in sample.answer.sequences(&group.prompt) {
                match prompts.iter_mut().find(|shared| shared.prompt == prompt) {
                    Some(shared) => shared.sequences.push(weighted(sample, sequence)),
                    None => prompts.push(WeightedPrompt { prompt, sequences: vec![weighted(sample, sequence)] }),
                }
            }
        }
        prompts
    });
    let sequences = samples().flat_map(|sample| sample.answer.sequences(&[]));
    let is_sound = sequences.flat_map(|(_, sequence)| &sequence.logprobs).all(|logprob| logprob.is_finite());
    Minibatch { prompts: prompts.collect(), tokens, is_sound }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recipe::LossSettings;
    use crate::train::batch::tests::group;

    fn with(loss: LossSettings) -> Recipe {
        let mut recipe = Recipe { loss, ..Recipe::default() };
        recipe.rollout.max_tokens = 10;
        recipe
    }

    fn advantages(groups: &[&[f64]], scale: Scale) -> Vec<f64> {
        let mut groups: Vec<_> = groups.iter().map(|rewards| group(rewards)).collect();
        assign_advantages(&mut groups, scale);
        groups.iter().flat_map(|group| &group.samples).map(|sample| sample.advantage).collect()
    }

    #[test]
    fn equal_rewards_get_exactly_zero() {
        for scale in [Scale::Group, Scale::Batch, Scale::None] {
            assert_eq!(advantages(&[&[0.35; 7], &[0.1; 3]], scale), [0.0; 10]);
        }
    }

    #[test]
    fn each_scale_has_its_own_spread() {
        let groups: [&[f64]; 2] = [&[1.0, 0.0], &[0.0, 0.0]];
        for (scale, wanted) in [(Scale::Group, 0.5_f64.sqrt()), (Scale::Batch, 1.0), (Scale::None, 0.5)] {
            let found = advantages(&groups, scale);
            assert!((found[0] - wanted).abs() < 1e-5 && found[1] == -found[0], "{scale:?}: {found:?}");
        }
    }

    #[test]
    fn an_answer_that_is_left_out_has_no_gradient_and_moves_no_advantage() {
        for scale in [Scale::Group, Scale::Batch] {
            let mut groups = [group(&[1.0, 0.0, 9.0])];
            groups[0].samples[2].reward = None;
            let settings = LossSettings { kl: 0.1, scale: Some(scale), ..LossSettings::default() };
            let minibatch = &weigh(&mut groups, &with(settings))[0];
            let found: Vec<_> = minibatch.prompts[0].sequences.iter().map(|answer| answer.advantages[0]).collect();
            assert_eq!((found, minibatch.tokens), (advantages(&[&[1.0, 0.0]], scale), 1 + 2));
        }
    }

    #[test]
    fn each_loss_has_its_own_divisor() {
        for (kind, divisor) in [(LossKind::Dapo, 6.0), (LossKind::Grpo, 9.0), (LossKind::DrGrpo, 30.0)] {
            let mut groups = [group(&[0.0, 0.0, 1.0])];
            let minibatches = weigh(&mut groups, &with(LossSettings { kind, ..LossSettings::default() }));
            assert_eq!(minibatches[0].prompts[0].sequences[2].divisor, divisor, "{kind}");
        }
    }

    #[test]
    fn answers_without_a_gradient_are_left_out_but_only_masked_ones_stop_counting() {
        let mut groups = [group(&[0.0, 1.0, 1.0]), group(&[1.0, 1.0])];
        groups[0].samples[2].answer.truncated = true;
        let minibatches = weigh(&mut groups, &with(LossSettings { mask_truncated: true, ..LossSettings::default() }));
        let kept: Vec<_> = minibatches[0].prompts.iter().map(|prompt| prompt.sequences.len()).collect();
        assert_eq!((kept, minibatches[0].tokens), (vec![2, 0], 3 + 3));
    }
}
