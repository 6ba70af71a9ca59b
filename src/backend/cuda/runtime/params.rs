//! Kernels' parameters. Each kernel takes one struct, which its source declares, with the shapes of its buffers.
//! `kernels!` declares the host's side of it, and every compilation checks that the two agree
//! (kernels/host_checks.cuh).

use super::{Buffer, Half};

/// A type that a kernel knows too.
pub trait CudaType {
    const SIZE: usize;
    const ALIGNMENT: usize;

    fn cuda_name() -> String;

    /// Adds the checks of every struct in it.
    fn add_checks(_checks: &mut Checks) {}
}

/// A field of a kernel's parameters.
pub trait Param: CudaType {
    /// Appends its `SIZE` bytes.
    fn write(&self, bytes: &mut Vec<u8>);
}

/// The parameters of one kernel. `kernels!` implements it.
pub trait Params {
    const FILE: &str;
    const KERNEL: &str;

    /// For all kernels of the file, so that they share one compilation.
    fn checks() -> Checks;

    /// Appends the fields, each at its alignment. The struct may have more padding at its end.
    fn write(&self, bytes: &mut Vec<u8>);
}

/// Lines of CUDA that compile only if the source's structs are the host's.
#[derive(Default)]
pub struct Checks(Vec<String>);

/// One field of a struct, for `Checks`.
pub struct Field {
    name: &'static str,
    cuda_type: String,
    size: usize,
    alignment: usize,
}

impl Checks {
    pub fn field<T: CudaType>(&mut self, name: &'static str) -> Field {
        T::add_checks(self);
        Field { name, cuda_type: T::cuda_name(), size: T::SIZE, alignment: T::ALIGNMENT }
    }

    /// Lays the fields out as C does, and returns the struct's size.
    pub fn add_struct(&mut self, name: &str, fields: &[Field]) -> usize {
        let (mut end, mut alignment) = (0usize, 1);
        for field in fields {
            let offset = end.next_multiple_of(field.alignment);
            self.add(format!("CHECK_FIELD({name}, {}, {}, {offset})", field.name, field.cuda_type));
            end = offset + field.size;
            alignment = alignment.max(field.alignment);
        }
        let size = end.next_multiple_of(alignment);
        let names: Vec<&str> = fields.iter().map(|field| field.name).collect();
        self.add(format!("CHECK_STRUCT({name}, {size}, {})", names.join(", ")));
        size
    }

    pub fn add_kernel(&mut self, kernel: &str, params: &str) {
        self.add(format!("CHECK_KERNEL({kernel}, {params})"));
    }

    fn add(&mut self, line: String) {
        if !self.0.contains(&line) {
            self.0.push(line);
        }
    }

    /// The text that NVRTC compiles.
    pub(super) fn program(&self, file: &str) -> String {
        format!("#include \"{file}\"\n#include \"host_checks.cuh\"\n{}\n", self.0.join("\n"))
    }
}

pub fn write_param<T: Param>(value: &T, bytes: &mut Vec<u8>) {
    bytes.resize(bytes.len().next_multiple_of(T::ALIGNMENT), 0);
    value.write(bytes);
}

/// Declares the kernels of one file, each with the fields of its parameter struct.
macro_rules! kernels {
    ($file:literal; $($kernel:ident($params:ident { $($field:ident: $type:ty),* $(,)? });)+) => {
        $(
            struct $params {
                $($field: $type),*
            }
        )+

        const _: () = {
            use $crate::backend::cuda::runtime::params::{Checks, Params, write_param};

            fn checks_of_file() -> Checks {
                let mut checks = Checks::default();
                $(
                    let fields = [$(checks.field::<$type>(stringify!($field))),*];
                    checks.add_struct(stringify!($params), &fields);
                    checks.add_kernel(stringify!($kernel), stringify!($params));
                )+
                checks
            }

            $(
                impl Params for $params {
                    const FILE: &str = $file;
                    const KERNEL: &str = stringify!($kernel);

                    fn checks() -> Checks {
                        checks_of_file()
                    }

                    fn write(&self, bytes: &mut Vec<u8>) {
                        $(write_param(&self.$field, bytes);)*
                    }
                }
            )+
        };
    };
}
pub(crate) use kernels;

/// Declares a struct that lies in device memory, and that kernels declare under the same name.
macro_rules! device_struct {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),* $(,)?
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type),*
        }

        impl $crate::backend::cuda::runtime::params::CudaType for $name {
            const SIZE: usize = size_of::<Self>();
            const ALIGNMENT: usize = align_of::<Self>();

            fn cuda_name() -> String {
                stringify!($name).into()
            }

            fn add_checks(checks: &mut $crate::backend::cuda::runtime::params::Checks) {
                let fields = [$(checks.field::<$type>(stringify!($field))),*];
                assert_eq!(checks.add_struct(stringify!($name), &fields), Self::SIZE);
            }
        }
    };
}
pub(crate) use device_struct;

/// Each Rust type, the name of its CUDA type, and how it turns into a number of that type.
macro_rules! scalars {
    ($($type:ty => $cuda_name:literal, $stored:ty, $convert:expr;)*) => {$(
        impl CudaType for $type {
            const SIZE: usize = size_of::<$stored>();
            const ALIGNMENT: usize = size_of::<$stored>();

            fn cuda_name() -> String {
                $cuda_name.into()
            }
        }

        impl Param for $type {
            fn write(&self, bytes: &mut Vec<u8>) {
                bytes.extend(<$stored>::to_le_bytes($convert(*self)));
            }
        }
    )*};
}

scalars! {
    bool => "bool", u8, u8::from;
    u8 => "u8", u8, u8::from;
    Half => "half", u16, u16::from;
    u32 => "u32", u32, u32::from;
    u64 => "u64", u64, u64::from;
    f32 => "float", f32, f32::from;
    // An `int` to the kernel.
    usize => "u32", i32, |size| i32::try_from(size).expect("sizes passed as int fit one");
}

impl<T: CudaType, const N: usize> CudaType for [T; N] {
    const SIZE: usize = N * T::SIZE;
    const ALIGNMENT: usize = T::ALIGNMENT;

    fn cuda_name() -> String {
        format!("{}[{N}]", T::cuda_name())
    }

    fn add_checks(checks: &mut Checks) {
        T::add_checks(checks);
    }
}

impl<T: Param, const N: usize> Param for [T; N] {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.iter().for_each(|value| value.write(bytes));
    }
}

impl<T: CudaType> CudaType for Buffer<T> {
    const SIZE: usize = size_of::<u64>();
    const ALIGNMENT: usize = size_of::<u64>();

    fn cuda_name() -> String {
        const { assert!(T::SIZE == size_of::<T>(), "a buffer's elements are the same on both sides") };
        format!("{}*", T::cuda_name())
    }

    fn add_checks(checks: &mut Checks) {
        T::add_checks(checks);
    }
}

impl<T: CudaType> Param for Buffer<T> {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.address().write(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::{Buffer, Params};

    kernels! {
        "example.cu";
        example(ExampleParams { flag: bool, values: Buffer<f32>, rows: usize });
    }

    #[test]
    fn the_bytes_lie_where_the_checks_say() {
        let mut bytes = Vec::new();
        ExampleParams { flag: true, values: Buffer::at(0x0302, 0), rows: 7 }.write(&mut bytes);
        assert_eq!(bytes, [1, 0, 0, 0, 0, 0, 0, 0, 2, 3, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0]);
        let expected = [
            "CHECK_FIELD(ExampleParams, flag, bool, 0)",
            "CHECK_FIELD(ExampleParams, values, float*, 8)",
            "CHECK_FIELD(ExampleParams, rows, u32, 16)",
            "CHECK_STRUCT(ExampleParams, 24, flag, values, rows)",
            "CHECK_KERNEL(example, ExampleParams)",
        ];
        assert_eq!(ExampleParams::checks().0, expected);
    }
}
