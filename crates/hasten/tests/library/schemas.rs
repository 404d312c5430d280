//! PyTorch's private operators that hasten calls by position, against the schemas of the PyTorch in use.
//!
//! No CPU can run most of them, but every build declares them all.

use std::collections::BTreeSet;
use std::path::Path;

use hasten::torch::{Operator, installation};

/// Each with the arguments that hasten passes. A release may add others after those, if they have defaults.
const CALLS: &[(&str, &str)] = &[
    (
        "aten::_flash_attention_forward",
        "Tensor query, Tensor key, Tensor value, Tensor? cum_seq_q, Tensor? cum_seq_k, SymInt max_q, SymInt max_k, \
         float dropout_p, bool is_causal, bool return_debug_mask, float? scale, SymInt? window_size_left, \
         SymInt? window_size_right",
    ),
    (
        "aten::_flash_attention_backward",
        "Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, Tensor cum_seq_q, \
         Tensor cum_seq_k, SymInt max_q, SymInt max_k, float dropout_p, bool is_causal, Tensor rng_state, \
         Tensor unused, float? scale, SymInt? window_size_left, SymInt? window_size_right",
    ),
    (
        "aten::_fused_sdp_choice",
        "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, float? scale, \
         bool enable_gqa",
    ),
    ("aten::_amp_foreach_non_finite_check_and_unscale_", "Tensor[] self, Tensor found_inf, Tensor inv_scale"),
    (
        "aten::_fused_adamw_",
        "Tensor[] self, Tensor[] grads, Tensor[] exp_avgs, Tensor[] exp_avg_sqs, Tensor[] max_exp_avg_sqs, \
         Tensor[] state_steps, float lr, float beta1, float beta2, float weight_decay, float eps, bool amsgrad, \
         bool maximize, Tensor? grad_scale",
    ),
    (
        "aten::_fused_sgd_",
        "Tensor[] self, Tensor[] grads, Tensor[] momentum_buffer_list, float weight_decay, float momentum, float lr, \
         float dampening, bool nesterov, bool maximize, bool is_first_step, Tensor? grad_scale",
    ),
    ("aten::_foreach_add_.List", "Tensor[] self, Tensor[] other, Scalar alpha"),
    ("aten::_foreach_add_.Scalar", "Tensor[] self, Scalar scalar"),
    ("aten::_foreach_addcdiv_.Scalar", "Tensor[] self, Tensor[] tensor1, Tensor[] tensor2, Scalar value"),
    ("aten::_foreach_addcmul_.Scalar", "Tensor[] self, Tensor[] tensor1, Tensor[] tensor2, Scalar value"),
    ("aten::_foreach_copy_", "Tensor[] self, Tensor[] src"),
    ("aten::_foreach_div_.Tensor", "Tensor[] self, Tensor other"),
    ("aten::_foreach_lerp_.Scalar", "Tensor[] self, Tensor[] tensors1, Scalar weight"),
    ("aten::_foreach_mul_.Scalar", "Tensor[] self, Scalar scalar"),
    ("aten::_foreach_norm.Scalar", "Tensor[] self, Scalar ord, ScalarType? dtype"),
    ("aten::_foreach_sqrt", "Tensor[] self"),
    (
        "aten::_scaled_mm",
        "Tensor self, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias, Tensor? scale_result, \
         ScalarType? out_dtype",
    ),
    ("_c10d_functional::all_gather_into_tensor", "Tensor input, int group_size, str group_name"),
    ("_c10d_functional::all_gather_into_tensor_out", "Tensor input, int group_size, str group_name"),
    ("_c10d_functional::all_reduce_", "Tensor input, str reduce_op, str group_name"),
    (
        "_c10d_functional::all_to_all_single",
        "Tensor input, SymInt[] output_split_sizes, SymInt[] input_split_sizes, str group_name",
    ),
    ("_c10d_functional::broadcast_", "Tensor input, int src, str group_name"),
    ("_c10d_functional::reduce_scatter_tensor", "Tensor input, str reduce_op, int group_size, str group_name"),
    ("_c10d_functional::wait_tensor", "Tensor tensor"),
];

/// These came with PyTorch 2.8.
const LATER_CALLS: &[(&str, &str)] = &[
    ("aten::_grouped_mm", "Tensor self, Tensor mat2, Tensor? offs"),
    ("aten::mm.dtype", "Tensor self, Tensor mat2, ScalarType out_dtype"),
    ("aten::addmm.dtype_out", "Tensor self, Tensor mat1, Tensor mat2, ScalarType out_dtype"),
];

#[track_caller]
fn assert_takes(name: &str, passed: &str) {
    // Its comma would cut an argument in two.
    let schema = Operator::find(name).unwrap().schema().replace("Dict(str, Any)", "Dict");
    let (arguments, _) = schema.split_once('(').unwrap().1.rsplit_once(") ->").unwrap();
    let mut passed = passed.split(", ");
    for argument in arguments.split(", ").filter(|argument| *argument != "*") {
        let (declaration, default) = argument.split_once('=').unzip();
        let (kind, name) = declaration.unwrap_or(argument).split_once(' ').unwrap();
        let Some(expected) = passed.next() else {
            assert!(default.is_some() || name == "out", "{name} is not passed to {schema}");
            continue;
        };
        // Without its mark for an argument that is written. A group's name may also be the group.
        let kind = kind
            .split_once('(')
            .map_or(kind.to_owned(), |(base, rest)| base.to_owned() + rest.split_once(')').unwrap().1);
        let kind = if kind == "Any" { "str" } else { &kind };
        assert_eq!(format!("{kind} {name}"), expected, "in {schema}");
    }
    assert_eq!(passed.next(), None, "in {schema}");
}

#[test]
fn each_private_operator_takes_what_it_is_given() {
    for (name, passed) in CALLS {
        assert_takes(name, passed);
    }
    for (name, passed) in LATER_CALLS {
        if installation().unwrap().version.starts_with("2.7.") {
            assert!(Operator::find(name).is_err());
        } else {
            assert_takes(name, passed);
        }
    }
    let results = |name| Operator::find(name).unwrap().schema().rsplit_once("-> ").unwrap().1.to_owned();
    assert!(
        results("aten::_flash_attention_forward")
            .starts_with("(Tensor output, Tensor softmax_logsumexp, Tensor rng_state, Tensor unused, ")
    );
    assert_eq!(results("aten::_fused_sdp_choice"), "int");
}

fn is_private(name: &str) -> bool {
    name.starts_with("aten::_") || name.starts_with("_c10d_functional::")
}

fn private_names(folder: &Path, names: &mut BTreeSet<String>) {
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            private_names(&path, names);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = std::fs::read_to_string(path).unwrap();
            names.extend(source.split('"').filter(|text| is_private(text)).map(str::to_owned));
        }
    }
}

#[test]
fn the_list_has_every_private_operator_in_the_source() {
    let mut names = BTreeSet::new();
    for entry in std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).unwrap() {
        private_names(&entry.unwrap().path().join("src"), &mut names);
    }
    let listed = CALLS.iter().chain(LATER_CALLS).map(|(name, _)| *name);
    assert_eq!(names, listed.filter(|name| is_private(name)).map(str::to_owned).collect());
}
