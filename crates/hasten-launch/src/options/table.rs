//! Every option, declared once: its flag, its key in a config, and the variable that carries it to the workers.

use super::setting::{Family, Setting, count, decimal, switch, text, truth};

const PRECISIONS: &[&str] = &["no", "fp16", "bf16", "fp8"];
const OFFLOADS: &[&str] = &["none", "cpu", "nvme"];
const STRATEGIES: &[&str] =
    &["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2", "1", "2", "3", "4", "5"];

pub(crate) const FAMILIES: &[Family] =
    &[JOB, SUPERVISION, TORCHRUN, MPI, DYNAMO, FSDP, DEEPSPEED, PARALLELISM, FP8, MEGATRON, CLOUD];

pub(crate) fn all() -> impl Iterator<Item = (&'static Family, &'static Setting)> {
    FAMILIES.iter().flat_map(|family| family.settings.iter().map(move |setting| (family, setting)))
}

const JOB: Family = Family::new(
    "Job",
    &[
        text("config_file").help("An accelerate config, in YAML or JSON [default: accelerate's own]"),
        switch("module").short('m').help("PROGRAM is a Python module"),
        switch("no_python").help("PROGRAM is an executable, even if its name ends in .py"),
        text("engine")
            .among(&["accelerate", "hasten"])
            .help("What runs a script that imports accelerate, itself or through a library [default: accelerate]"),
        switch("cpu").help("Use no accelerator"),
        switch("multi_gpu").help("Use an accelerator, and fail if there is none"),
        text("device").help("Use this kind of device, and fail if there is none"),
        text("gpu_ids").in_config().help("The cards to use, with commas between [default: all]"),
        count("num_processes").in_config().help("Workers on all machines together [default: one for each card]"),
        count("num_machines").in_config().help("[default: the scheduler's, or 1]"),
        count("machine_rank").in_config().help("This machine's number, from 0"),
        text("main_process_ip").in_config().help("The name or address of machine 0"),
        count("main_process_port").in_config().help("[default: a free one; on several machines, 29500]"),
        count("num_cpu_threads_per_process").help("[default: on the CPU, each worker's share of the cores]"),
        text("mixed_precision")
            .among(PRECISIONS)
            .or("no")
            .in_config()
            .sets("ACCELERATE_MIXED_PRECISION")
            .help("[default: no]"),
        switch("debug")
            .in_config()
            .sets("ACCELERATE_DEBUG_MODE")
            .help("Have accelerate and hasten compare shapes before each collective"),
        switch("enable_cpu_affinity")
            .in_config()
            .help("Have accelerate bind each worker to the cores nearest its card"),
        switch("use_fsdp").help("Turn on the --fsdp-* options"),
        switch("use_deepspeed").help("Turn on DeepSpeed's options"),
        switch("use_megatron_lm").help("Turn on the --megatron-lm-* options"),
        switch("use_parallelism_config").help("Turn on the --parallelism-config-* options"),
        switch("simulate").help("Give hasten's own workers simulated devices"),
        switch("dry_run").help("Print each worker's command and variables; start and contact nothing"),
        switch("json").help("With --dry-run, print one JSON object"),
        // There is one network, and no traceback to hide.
        switch("same_network").in_config(),
        switch("quiet").short('q'),
        text("main_training_function").in_config(),
    ],
);

/// Both launchers have these, but for the last three.
const SUPERVISION: Family = Family::new(
    "Supervision",
    &[
        count("max_restarts")
            .or("0")
            .of_torchrun()
            .help("Start all workers again this often after a failure [default: 0]"),
        decimal("shutdown_timeout")
            .of_torchrun()
            .help("Seconds between stopping workers and killing them [default: 30, or until hasten's have saved; after a failure, 5]"),
        text("log_dir").of_torchrun().help("Also write each worker's output to files under this folder"),
        text("tee")
            .short('t')
            .of_torchrun()
            .help("Log these streams and show them with a prefix: 1 stdout, 2 stderr, 3 both, or RANK:N,..."),
        text("role").or("default").of_torchrun().help("The workers' name in that prefix"),
        text("rdzv_backend")
            .or("static")
            .in_config()
            .of_torchrun()
            .help("static; or c10d, which numbers machines as they arrive"),
        text("rdzv_conf").of_torchrun(),
        decimal("monitor_interval").of_torchrun(),
        decimal("signal_timeout").help("As --shutdown_timeout, but only after a signal, when workers may be saving"),
        switch("prefix_output").help("Begin each line of output with its worker's rank"),
        decimal("timeout")
            .help("Seconds to wait for other machines, and in hasten's workers for other ranks [default: 600]"),
    ],
);

/// Using one of these says that the command was torchrun's, which knows no default config.
pub(crate) const TORCHRUN: Family = Family::new(
    "As in torchrun",
    &[
        text("nproc_per_node")
            .of_torchrun()
            .help("Workers on this machine: a number, auto, cpu, gpu or a kind of device"),
        text("nnodes").of_torchrun().help("The number of machines"),
        count("node_rank").of_torchrun().help("This machine's number, from 0"),
        text("master_addr").of_torchrun().help("The name or address of machine 0"),
        count("master_port").of_torchrun().help("A port on machine 0"),
        text("rdzv_endpoint").of_torchrun().help("Both, as HOST:PORT"),
        text("rdzv_id").of_torchrun().help("A name that keeps this job's machines apart from another's"),
        switch("standalone").of_torchrun().help("One machine and a free port, whatever a scheduler says"),
        text("redirects").short('r').of_torchrun().help("Log these streams and do not show them; as for --tee"),
        text("local_ranks_filter").of_torchrun().help("Show the output of these local ranks only"),
        text("log_line_prefix_template")
            .of_torchrun()
            .help("The prefix, with ${rank}, ${local_rank}, ${hostname} and ${role_name}"),
        switch("virtual_local_rank").of_torchrun().help("Show each worker only its own card, as local rank 0"),
        text("signals_to_handle").of_torchrun(),
        switch("run_path").of_torchrun(),
        text("start_method").among(&["spawn", "fork", "forkserver"]).of_torchrun(),
        text("local_addr").of_torchrun(),
        text("numa_binding").of_torchrun(),
        text("logs_specs").of_torchrun(),
        text("event_log_handler").of_torchrun(),
        text("duplicate_stdout_filters").of_torchrun(),
        text("duplicate_stderr_filters").of_torchrun(),
    ],
);

const MPI: Family =
    Family::new("MPI", &[text("mpirun_hostfile").help("Have mpirun start the job on the machines in this file")])
        .in_section("mpirun_config", "mpirun_");

pub(crate) const DYNAMO: Family = Family::new(
    "torch.compile",
    &[
        text("dynamo_backend").or("NO").in_capitals(),
        text("dynamo_mode").or("default"),
        switch("dynamo_use_fullgraph").or("false"),
        switch("dynamo_use_dynamic"),
        switch("dynamo_use_regional_compilation").or("false"),
    ],
)
.in_section("dynamo_config", "dynamo_")
.exported_as("ACCELERATE_");

pub(crate) const FSDP: Family = Family::new(
    "FSDP",
    &[
        text("fsdp_version").among(&["1", "2"]).or("1"),
        text("fsdp_sharding_strategy").among(STRATEGIES).or("FULL_SHARD"),
        // A boolean in version 2, and a strategy's name in files for version 1.
        text("fsdp_reshard_after_forward").or("true").in_small_letters(),
        text("fsdp_auto_wrap_policy"),
        count("fsdp_min_num_params").or("100000000"),
        text("fsdp_transformer_layer_cls_to_wrap").sets("FSDP_TRANSFORMER_CLS_TO_WRAP"),
        text("fsdp_backward_prefetch"),
        text("fsdp_state_dict_type"),
        truth("fsdp_offload_params").or("false"),
        truth("fsdp_forward_prefetch").or("false"),
        truth("fsdp_activation_checkpointing").or("false"),
        truth("fsdp_activation_checkpointing_offload").or("false"),
        truth("fsdp_use_orig_params").or("true"),
        truth("fsdp_cpu_ram_efficient_loading").or("true"),
        truth("fsdp_sync_module_states").or("true"),
        text("fsdp_ignored_modules"),
    ],
)
.in_section("fsdp_config", "fsdp_")
.exported_as("");

pub(crate) const DEEPSPEED: Family = Family::new(
    "DeepSpeed",
    &[
        text("deepspeed_config_file").sets("ACCELERATE_DEEPSPEED_CONFIG_FILE"),
        text("zero_stage").among(&["0", "1", "2", "3"]).sets("ACCELERATE_DEEPSPEED_ZERO_STAGE"),
        text("offload_optimizer_device").among(OFFLOADS).sets("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE"),
        text("offload_param_device").among(OFFLOADS).sets("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE"),
        text("offload_optimizer_nvme_path").sets("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_NVME_PATH"),
        text("offload_param_nvme_path").sets("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH"),
        count("gradient_accumulation_steps").or_auto().sets("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"),
        decimal("gradient_clipping").or_auto().sets("ACCELERATE_GRADIENT_CLIPPING"),
        truth("zero3_init_flag").sets("ACCELERATE_DEEPSPEED_ZERO3_INIT"),
        truth("zero3_save_16bit_model").sets("ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL"),
        text("deepspeed_moe_layer_cls_names").sets("ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES"),
        text("deepspeed_multinode_launcher"),
        text("deepspeed_hostfile"),
        text("deepspeed_exclusion_filter"),
        text("deepspeed_inclusion_filter"),
    ],
)
.in_section("deepspeed_config", "");

pub(crate) const PARALLELISM: Family = Family::new(
    "Parallelism",
    &[
        count("parallelism_config_dp_replicate_size").or("1"),
        count("parallelism_config_dp_shard_size").or("1"),
        count("parallelism_config_tp_size").or("1"),
        count("parallelism_config_cp_size").or("1"),
        text("parallelism_config_cp_backend").or("torch"),
        text("parallelism_config_cp_comm_strategy").or("allgather"),
        count("parallelism_config_sp_size").or("1"),
        text("parallelism_config_sp_backend").or("deepspeed"),
        count("parallelism_config_sp_seq_length"),
        truth("parallelism_config_sp_seq_length_is_variable").or("true"),
        text("parallelism_config_sp_attn_implementation").or("sdpa"),
    ],
)
.in_section("parallelism_config", "parallelism_config_")
.exported_as("");

pub(crate) const FP8: Family = Family::new(
    "fp8",
    &[
        text("fp8_backend").among(&["TE", "AO", "MSAMP"]),
        switch("fp8_use_autocast_during_eval").or("false"),
        count("fp8_margin").or("0"),
        count("fp8_interval").or("1"),
        text("fp8_format").among(&["HYBRID", "E4M3", "E5M2"]).or("HYBRID"),
        count("fp8_amax_history_len").or("1024"),
        text("fp8_amax_compute_algo").among(&["most_recent", "max"]).or("most_recent"),
        text("fp8_override_linear_precision").or("false,false,false"),
        truth("fp8_enable_fsdp_float8_all_gather").or("true"),
        truth("fp8_pad_inner_dim").or("true"),
        // MS-AMP's, which older releases of accelerate read.
        text("fp8_opt_level"),
    ],
)
.in_section("fp8_config", "fp8_")
.exported_as("ACCELERATE_");

pub(crate) const MEGATRON: Family = Family::new(
    "Megatron-LM",
    &[
        count("megatron_lm_tp_degree").or("1"),
        count("megatron_lm_pp_degree").or("1"),
        decimal("megatron_lm_gradient_clipping").or("1.0"),
        count("megatron_lm_num_micro_batches"),
        truth("megatron_lm_sequence_parallelism"),
        truth("megatron_lm_recompute_activations"),
        text("megatron_lm_recompute_granularity"),
        text("megatron_lm_recompute_method"),
        count("megatron_lm_recompute_num_layers"),
        truth("megatron_lm_use_distributed_optimizer"),
        truth("megatron_lm_use_custom_fsdp").or("false"),
        truth("megatron_lm_no_load_optim").or("false"),
        truth("megatron_lm_no_save_optim").or("false"),
        truth("megatron_lm_eod_mask_loss").or("false"),
        truth("megatron_lm_optimizer_cpu_offload").or("false"),
        truth("megatron_lm_overlap_cpu_optimizer_d2h_h2d").or("false"),
        truth("megatron_lm_use_precision_aware_optimizer").or("false"),
        count("megatron_lm_decoder_last_pipeline_num_layers"),
        text("megatron_lm_attention_backend"),
        decimal("megatron_lm_attention_dropout"),
        decimal("megatron_lm_hidden_dropout"),
        truth("megatron_lm_attention_softmax_in_fp32"),
        count("megatron_lm_expert_model_parallel_size"),
        count("megatron_lm_expert_tensor_parallel_size"),
        count("megatron_lm_context_parallel_size"),
        truth("megatron_lm_calculate_per_token_loss"),
        truth("megatron_lm_use_rotary_position_embeddings"),
    ],
)
.in_section("megatron_lm_config", "megatron_lm_")
.exported_as("");

/// Taken only so that a job for a TPU or SageMaker is refused by name, and any other config that holds them loads.
const CLOUD: Family = Family::new(
    "",
    &[
        switch("tpu"),
        switch("tpu_cluster"),
        switch("no_tpu_cluster"),
        switch("tpu_use_sudo").in_config(),
        switch("downcast_bf16").in_config(),
        text("vm"),
        text("env"),
        text("aws_access_key_id"),
        text("aws_secret_access_key"),
    ],
);
