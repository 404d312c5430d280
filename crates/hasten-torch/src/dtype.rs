//! The types of a tensor's elements.

use std::fmt;

/// An element type, as libtorch's `ScalarType` numbers it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DType(pub(crate) i8);

macro_rules! dtypes {
    ($($constant:ident = $code:literal, $name:literal;)*) => {
        impl DType {
            $(#[doc = concat!("`torch.", $name, "`")] pub const $constant: Self = Self($code);)*
        }

        impl fmt::Debug for DType {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($code => formatter.write_str($name),)*
                    code => write!(formatter, "scalar type {code}"),
                }
            }
        }
    };
}

dtypes! {
    U8 = 0, "uint8";
    I8 = 1, "int8";
    I32 = 3, "int32";
    I64 = 4, "int64";
    F16 = 5, "float16";
    F32 = 6, "float32";
    F64 = 7, "float64";
    COMPLEX128 = 10, "complex128";
    BOOL = 11, "bool";
    BF16 = 15, "bfloat16";
    F8_E5M2 = 23, "float8_e5m2";
    F8_E4M3 = 24, "float8_e4m3fn";
    F8_E5M2_FNUZ = 25, "float8_e5m2fnuz";
    F8_E4M3_FNUZ = 26, "float8_e4m3fnuz";
}

impl DType {
    /// The bytes of one element, of a type that has a name here.
    pub fn size(self) -> usize {
        match self {
            Self::COMPLEX128 => 16,
            Self::I64 | Self::F64 => 8,
            Self::I32 | Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            _ => 1,
        }
    }
}

/// A Rust number that a tensor can hold.
pub trait Element: bytemuck::Pod {
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($number:ty = $dtype:ident),*) => {
        $(impl Element for $number {
            const DTYPE: DType = DType::$dtype;
        })*
    };
}

elements!(u8 = U8, i32 = I32, i64 = I64, f32 = F32, f64 = F64);
