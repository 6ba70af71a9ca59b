//! Needs NVRTC but no card, so CI runs it.

use std::rc::Rc;

use super::super::engine::{EngineBuffers, EngineParts};
use super::super::learner::{LearnerBuffers, LearnerParts};
use super::super::network::Network;
use super::super::runtime::{Carver, Compiler, FILES, Nvrtc, Target};
use super::super::transfer::{Transfer, TransferBuffers};
use super::super::weights::RunWeights;
use super::*;
use crate::backend::{Lora, MemoryPlan};

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_for_every_architecture() {
    for (architecture, shared_kib) in [(80, 163), (89, 99), (90, 227), (120, 99), (121, 99)] {
        let target =
            Target { architecture, hopper: architecture == 90, multiprocessors: 16, shared_bytes: shared_kib << 10 };
        let formats = [Format::Native].into_iter().chain(Format::QUANTIZED).cycle();
        Nvrtc::load(13, target).expect("this test needs NVRTC");
        let mut compiled = Vec::new();
        for (index, (weights, config)) in formats.zip(configs().into_iter().cycle()).enumerate().take(8) {
            // The other architectures compile the same code as sm_80, so three variants are enough for them.
            if ![80, 90].contains(&architecture) && index > 1 && !config.heads().gated {
                continue;
            }
            let precision = if index % 3 == 2 { Precision::Fp16 } else { Precision::Bf16 };
            let kv = if index % 2 == 1 { KvFormat::Int8 } else { KvFormat::Native };
            let lora = Lora { rank: 8, alpha: 8.0, merged: index % 3 != 1 };
            let training = Some(Training { lora: Some(lora), ..Training::default() });
            // The last has every format that a GGUF can, several to a matrix.
            let weights =
                if index == 7 { Prequantized::new(&WEIGHTS, &config, &MIXED).formats } else { weights.into() };
            let setup = Setup { draft: [7, 0, 2][index % 3], weights, precision, kv, training, ..setup(config) };
            let compiler = Rc::new(Compiler::new(target, precision).unwrap());
            let plan = MemoryPlan { micro_batch_tokens: 1024, kv_tokens: 1024, ..MemoryPlan::default() };
            Carver::measure(|carver| {
                let RunWeights { trained, policy, .. } = RunWeights::carve(carver, &setup);
                Transfer::new(&compiler, &setup, TransferBuffers::carve(carver, &policy));
                let policy = Network::new(&compiler, &setup.config, policy);
                EngineParts::new(&compiler, &setup, &policy, EngineBuffers::carve(carver, &setup, plan.kv_tokens));
                LearnerParts::new(
                    &compiler,
                    trained.unwrap(),
                    Default::default(),
                    LearnerBuffers::carve(carver, &setup, plan),
                );
            });
            compiled.extend(compiler.finish().unwrap_or_else(|error| panic!("{error}")));
        }
        for (file, _) in FILES.iter().filter(|(file, _)| file.ends_with(".cu")) {
            assert!(compiled.contains(file), "nothing compiles {file}");
        }
    }
}
