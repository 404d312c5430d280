//! The ways to spread a run over processes.

use std::fmt;
use std::str::FromStr;

macro_rules! choices {
    ($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$attribute])* $variant,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(match self {
                    $(Self::$variant => $text,)*
                })
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(format!("it must be one of {}", [$($text),*].join(", "))),
                }
            }
        }
    };
}

choices! {
    /// What the processes divide among them. Each level includes those before it.
    Sharding {
        /// Nothing: each process has a whole copy, as in DDP.
        #[default]
        None = "none",
        /// The optimizer's state, as in ZeRO 1.
        Optimizer = "optimizer",
        /// The gradients too, as in ZeRO 2.
        Gradients = "gradients",
        /// The units' weights too, as in ZeRO 3 and FSDP.
        Full = "full",
    }
}

impl Sharding {
    /// Whether each rank updates only its shard of the weights, and keeps optimizer state for that alone.
    pub fn shards_optimizer(self) -> bool {
        self != Self::None
    }

    /// Whether each backward pass reduce-scatters its gradients, so that no rank keeps whole ones.
    pub fn shards_gradients(self) -> bool {
        matches!(self, Self::Gradients | Self::Full)
    }

    /// Whether a unit's weights are whole only while it runs.
    pub fn shards_parameters(self) -> bool {
        self == Self::Full
    }
}

choices! {
    /// What is kept in host memory, and not on the accelerator.
    Offload {
        /// Nothing.
        #[default]
        None = "none",
        /// The optimizer's state. The host also does the update.
        Optimizer = "optimizer",
        /// The units' weights too, between their runs. It needs [`Sharding::Full`].
        All = "all",
    }
}

choices! {
    /// The form in which gradients travel. 16 bits halve the traffic, and round the gradients.
    Compression {
        /// The gradients' own type.
        #[default]
        None = "none",
        /// fp16, after scaling to the mean.
        Fp16 = "fp16",
        /// bf16.
        Bf16 = "bf16",
        /// Between replicas, each matrix as the product of two thin ones. What that leaves out is sent in later steps.
        PowerSgd = "powersgd",
    }
}
