//! A LoRA run's weights: its starting model as training held it, with the adapter merged in.

use anyhow::Result;

use super::checkpoint::Tensors;
use crate::backend::Lora;
use crate::model::{Role, Rounded, Stored, StoredType, TensorSpec, WeightSource, merge_lora};

pub struct Merged<'a> {
    pub base: Rounded<'a>,
    /// The type that training held the base's projections in.
    pub base_type: StoredType,
    pub factors: Tensors<'a>,
    pub lora: Lora,
}

impl WeightSource for Merged<'_> {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        let stored = self.base.tensor(spec)?;
        if spec.role != Role::Projection {
            return Ok(stored);
        }
        let factor = |letter: char| {
            let name = spec.name.replace(".weight", &format!(".lora_{letter}.weight"));
            self.factors.tensor(&TensorSpec { name, ..spec.clone() }).map(|factor| factor.to_f32())
        };
        let mut values = stored.converted(self.base_type, spec.offset).to_f32();
        merge_lora(&mut values, &factor('A')?, &factor('B')?, self.lora.rank, self.lora.scale());
        Ok(Stored::of_f32(&values))
    }
}
