//! The model that a recipe's `[teacher]` names.

use anyhow::{Context, Result};

use crate::backend::TeacherSetup;
use crate::console::excerpt;
use crate::error::bad_input;
use crate::model::{Formats, Model, WeightSource};
use crate::open::{Opened, Request};
use crate::quant::Quantization;
use crate::recipe::TeacherSettings;

pub struct Teacher {
    /// `None` for the student's own starting weights.
    model: Option<Model>,
    /// The hub's commit, for a model from there.
    pub revision: Option<String>,
}

impl Teacher {
    pub fn open(settings: &TeacherSettings, student: &Model, request: Request<'_>) -> Result<Self> {
        if settings.name == TeacherSettings::SELF {
            return Ok(Self { model: None, revision: None });
        }
        let open = || -> Result<Self> {
            let Opened { model, revision } = request.open(&settings.name)?;
            require_same_vocabulary(&model, student)?;
            Ok(Self { model: Some(model), revision })
        };
        open().with_context(|| format!("the teacher {}", settings.name))
    }

    pub fn setup(&self, settings: &TeacherSettings, student: &Model) -> TeacherSetup {
        let model = self.model(student);
        let stored = model.stored_formats().filter(|_| settings.weights == Quantization::NATIVE);
        let weights = stored.unwrap_or_else(|| Formats::new(settings.weights, &model.config));
        TeacherSetup { config: model.config.clone(), weights }
    }

    pub fn model<'a>(&'a self, student: &'a Model) -> &'a Model {
        self.model.as_ref().unwrap_or(student)
    }
}

/// The teacher scores the student's very ids. Its head may have more spare rows, as larger Qwen models do.
fn require_same_vocabulary(teacher: &Model, student: &Model) -> Result<()> {
    const CURE: &str = "A teacher needs the student's vocabulary: take a larger model of the same family";
    let (rows, student_rows) = (teacher.config.vocab, student.config.vocab);
    if rows < student_rows {
        return Err(bad_input!("its `vocab_size` is {rows}, and the student's {student_rows}. {CURE}"));
    }
    let Some(id) = (0..rows as u32).find(|&id| teacher.tokenizer.token(id) != student.tokenizer.token(id)) else {
        return Ok(());
    };
    let [theirs, ours] =
        [teacher, student].map(|model| model.tokenizer.token(id).map_or("unused".into(), |token| excerpt(&token)));
    Err(bad_input!("its token {id} is {theirs}, and the student's {ours}. {CURE}"))
}
