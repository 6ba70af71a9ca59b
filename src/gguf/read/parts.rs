//! A GGUF that may be split over several files, as `llama-gguf-split` writes them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;

use super::file::{File, Metadata, Tensor, damaged};
use crate::console::excerpt;
use crate::error::bad_input;
use crate::gguf::fused;

/// Every file of the set that `name` is one of: `NAME-00001-of-00003.gguf` and so on, or `name` alone.
pub fn part_names(name: &str) -> Vec<String> {
    let split = || {
        let (numbered, ending) = name.rsplit_once('.')?;
        let (numbered, count) = numbered.rsplit_once("-of-")?;
        let (stem, number) = numbered.rsplit_once('-')?;
        let value = |digits: &str| digits.parse::<u16>().ok().filter(|&value| digits.len() == 5 && value > 0);
        let names = (1..=value(number).and(value(count))?).map(|part| format!("{stem}-{part:05}-of-{count}.{ending}"));
        Some(names.collect())
    };
    split().unwrap_or_else(|| vec![name.into()])
}

pub struct Parts {
    files: Vec<File>,
    /// By name, each with the number of its file.
    pub tensors: BTreeMap<String, (usize, Tensor)>,
    /// The names of the files' fused tensors. `tensors` has their parts instead.
    pub fused: Vec<String>,
}

impl Parts {
    /// `path` is any one of the files.
    pub fn open(path: &Path) -> Result<Self> {
        let names = path.to_str().map_or_else(
            || vec![path.into()],
            |name| part_names(name).into_iter().map(std::path::PathBuf::from).collect(),
        );
        Self::join(names.iter().map(|name| File::open(name)).collect::<Result<_>>()?)
    }

    /// `files` are in the order of `part_names`.
    pub fn join(files: Vec<File>) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        let mut fused = Vec::new();
        for (index, File { metadata, tensors: listed, .. }) in files.iter().enumerate() {
            let number = metadata.get::<u16>("split.no")?.map_or(0, usize::from);
            let count = metadata.get::<u16>("split.count")?.map_or(1, usize::from).max(1);
            if (number, count) != (index, files.len()) {
                return Err(bad_input!(
                    "{} is part {} of {count}, so its name must end in -{:05}-of-{count:05}.gguf, with the other parts \
                     beside it",
                    metadata.path.display(),
                    number + 1,
                    number + 1,
                ));
            }
            let mut separate = Vec::new();
            for tensor in listed {
                if let Some(parts) = unfused(tensor, &files[0].metadata)? {
                    separate.extend(parts);
                    fused.push(tensor.name.clone());
                } else {
                    separate.push(tensor.clone());
                }
            }
            for tensor in separate {
                if tensors.insert(tensor.name.clone(), (index, tensor.clone())).is_some() {
                    return Err(damaged(&metadata.path, format_args!("{} is listed twice", excerpt(&tensor.name))));
                }
            }
        }
        Ok(Self { files, tensors, fused })
    }

    pub fn metadata(&self) -> &Metadata {
        &self.files[0].metadata
    }

    pub fn path_of(&self, file: usize) -> &Path {
        &self.files[file].metadata.path
    }

    /// `None` if the files were opened without their weights.
    pub fn bytes(&self, (file, tensor): &(usize, Tensor)) -> Option<&[u8]> {
        self.files[*file].bytes(tensor)
    }

    pub fn are_whole(&self) -> bool {
        self.files.iter().all(File::is_whole)
    }
}

/// The two matrices that `tensor` holds, if it is a fused one.
fn unfused(tensor: &Tensor, metadata: &Metadata) -> Result<Option<[Tensor; 2]>> {
    let Some(([first, second], fusion)) = fused::parts_of(&tensor.name) else { return Ok(None) };
    let second_rows: usize = metadata.require(fusion.second_rows)?;
    let (rows, columns) = match tensor.shape[..] {
        [rows, columns] if rows > second_rows => (rows, columns),
        _ => return Err(damaged(&metadata.path, format_args!("{} is too small", excerpt(&tensor.name)))),
    };
    let Range { start, end } = tensor.range;
    let middle = end - (end - start) / rows * second_rows;
    Ok(Some([
        Tensor { name: first, shape: vec![rows - second_rows, columns], kind: tensor.kind, range: start..middle },
        Tensor { name: second, shape: vec![second_rows, columns], kind: tensor.kind, range: middle..end },
    ]))
}
