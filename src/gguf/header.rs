//! The start of a GGUF file, version 3: its metadata and its list of tensors.

use super::tensor_type::TensorType;

/// Each tensor's data begins at a multiple of this.
pub const ALIGNMENT: usize = 32;

pub trait Value {
    const TYPE: u32;

    fn append_to(&self, bytes: &mut Vec<u8>);
}

macro_rules! number_values {
    ($($number:ty = $id:literal),*) => {$(
        impl Value for $number {
            const TYPE: u32 = $id;

            fn append_to(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }
    )*};
}
number_values!(u32 = 4, i32 = 5, f32 = 6, u64 = 10);

impl Value for bool {
    const TYPE: u32 = 7;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }
}

impl Value for &str {
    const TYPE: u32 = 8;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).append_to(bytes);
        bytes.extend(self.as_bytes());
    }
}

impl<T: Value> Value for Vec<T> {
    const TYPE: u32 = 9;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        T::TYPE.append_to(bytes);
        (self.len() as u64).append_to(bytes);
        self.iter().for_each(|item| item.append_to(bytes));
    }
}

#[derive(Default)]
pub struct Header {
    key_count: u64,
    keys: Vec<u8>,
    tensor_count: u64,
    tensors: Vec<u8>,
    data_bytes: usize,
}

impl Header {
    pub fn set<T: Value>(&mut self, key: &str, value: T) {
        self.key_count += 1;
        key.append_to(&mut self.keys);
        T::TYPE.append_to(&mut self.keys);
        value.append_to(&mut self.keys);
    }

    /// The tensors' data must follow the header in this order, each padded to the alignment.
    pub fn list_tensor(&mut self, name: &str, shape: &[usize], kind: TensorType) {
        self.tensor_count += 1;
        name.append_to(&mut self.tensors);
        (shape.len() as u32).append_to(&mut self.tensors);
        shape.iter().rev().for_each(|&length| (length as u64).append_to(&mut self.tensors));
        kind.id().append_to(&mut self.tensors);
        (self.data_bytes as u64).append_to(&mut self.tensors);
        self.data_bytes += kind.bytes(shape.iter().product()).next_multiple_of(ALIGNMENT);
    }

    pub fn into_bytes(self) -> Vec<u8> {
        let mut bytes = b"GGUF".to_vec();
        3_u32.append_to(&mut bytes);
        self.tensor_count.append_to(&mut bytes);
        self.key_count.append_to(&mut bytes);
        bytes.extend(self.keys);
        bytes.extend(self.tensors);
        bytes
    }
}
