//! What workers are told, from flags, schedulers and devices.

use super::*;

const RANKS: &str = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE";
const MASTER: &str = "MASTER_ADDR MASTER_PORT";

#[test]
fn both_launchers_spellings_give_the_same_ranks() {
    for flags in [
        "--num_machines 3 --machine_rank 2 --num_processes 6 --main_process_ip node0 --main-process-port 1234",
        "--nnodes=3 --node-rank=2 --nproc-per-node=2 --master_addr=node0 --master_port=1234",
        "--nnodes 3:3 --node_rank 2 --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint node0:1234",
    ] {
        let plan = Site::new().plan(flags);
        assert_eq!((plan.of(RANKS), plan.first(MASTER)), ("4 6 0 2 2 3|5 6 1 2 2 3".into(), "node0 1234".into()));
    }
    let plan = Site::new().plan("--cpu --num_processes 2");
    assert_eq!(plan.first("MASTER_ADDR GLOO_SOCKET_IFNAME ACCELERATE_USE_CPU HASTEN_DEVICE"), "127.0.0.1 lo true cpu");
}

#[test]
fn a_script_a_module_and_an_executable_each_get_their_own_arguments_untouched() {
    let site = Site::new().with("PYTHON_EXEC=/bin/echo");
    site.write("train.py", "").write("bare", "").write("install", "");
    let printed =
        |arguments: &str| Ended::of(site.hasten(&format!("launch {arguments}")).spawn().unwrap()).with(0, &[]).stdout;
    assert_eq!(printed("train.py --cpu -m -- --json $$ ${local_rank}"), "-u train.py --cpu -m -- --json $$ 0\n");
    assert_eq!(printed("-m package.train --help"), "-u -m package.train --help\n");
    assert_eq!([printed("bare"), printed("install")], ["-u bare\n", "-u install\n"]);
    assert_eq!(printed("echo x --help"), "x --help\n");
    assert!(printed("hasten --version").starts_with("hasten 0."));
    for (arguments, words) in [
        ("absent.py", "cannot find the script"),
        ("absent", "cannot find the program"),
        ("--no_python ./train.py", "chmod +x"),
    ] {
        Ended::of(site.hasten(&format!("launch {arguments}")).spawn().unwrap()).with(2, &[words]);
    }
}

#[test]
fn hastens_engine_starts_python_programs_through_its_package() {
    let site = Site::new().with("PYTHON_EXEC=/bin/echo");
    site.write("train.py", "");
    let launch = |arguments: &str| Ended::of(site.hasten(&format!("launch {arguments}")).spawn().unwrap());
    assert_eq!(launch("--engine hasten train.py -m").with(0, &[]).stdout, "-u -m hasten.compat train.py -m\n");
    assert_eq!(launch("--engine hasten -m train").with(0, &[]).stdout, "-u -m hasten.compat -m train\n");
    assert_eq!(launch("--engine accelerate train.py").with(0, &[]).stdout, "-u train.py\n");
    launch("--engine hasten echo").with(2, &["needs a Python script"]);
}

#[test]
fn schedulers_give_the_ranks_and_the_master() {
    let slurm = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_NNODES=2 SLURM_JOB_NODELIST=gpu[03-04]";
    for (variables, flags, ranks, master) in [
        (
            &*format!("{slurm} SLURM_NTASKS=2 SLURM_PROCID=1 SLURM_LOCALID=0"),
            "--nproc_per_node 2",
            "2 4 0 2 1 2|3 4 1 2 1 2",
            "gpu03",
        ),
        (&format!("{slurm} SLURM_NTASKS=8 SLURM_PROCID=6 SLURM_LOCALID=2"), "", "6 8 2 4 1 2", "gpu03"),
        (&format!("{slurm} SLURM_NTASKS=2 SLURM_PROCID=1"), "--standalone", "0 1 0 1 0 1", "127.0.0.1"),
        (&format!("{slurm} SLURM_NTASKS=2 SLURM_PROCID=1"), "--num_machines 1", "0 1 0 1 0 1", "127.0.0.1"),
        ("SLURM_SUBMIT_DIR=/ SLURM_NNODES=2 SLURM_NTASKS=8 SLURM_PROCID=0", "", "0 1 0 1 0 1", "127.0.0.1"),
        ("PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=a", "--standalone", "0 1 0 1 0 1", "127.0.0.1"),
        ("PET_NNODES=2 PET_NODE_RANK=1 PET_RDZV_ENDPOINT=a:1", "--master_addr b --nproc 1", "1 2 0 1 1 2", "b"),
        ("SLURM_NNODES=1 SLURM_NTASKS=8 SLURM_PROCID=0", "--num_processes 2", "0 2 0 2 0 1|1 2 1 2 0 1", "127.0.0.1"),
        (
            "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 \
             OMPI_MCA_orte_hnp_uri=1.0;tcp://10.0.0.1,10.1.0.1:5000",
            "--num_machines 2 --num_processes 4",
            "3 4 1 2 1 2",
            "10.0.0.1",
        ),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 MASTER_ADDR=head", "", "1 2 1 2 0 1", "127.0.0.1"),
        ("SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_NTASKS=2 MASTER_ADDR=head", "", "1 2 1 2 0 1", "head"),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1 MASTER_ADDR=head", "", "1 2 0 1 1 2", "head"),
        (
            "RANK=1 WORLD_SIZE=2 MASTER_ADDR=job-master-0 MASTER_PORT=23456",
            "--nproc_per_node 2",
            "2 4 0 2 1 2|3 4 1 2 1 2",
            "job-master-0",
        ),
        (
            "RANK=1 WORLD_SIZE=4 PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=2 PET_MASTER_ADDR=job-master-0",
            "",
            "2 4 0 2 1 2|3 4 1 2 1 2",
            "job-master-0",
        ),
    ] {
        let plan = Site::new().with(variables).plan(flags);
        assert_eq!((&*plan.of(RANKS), &*plan.first("MASTER_ADDR")), (ranks, master), "{variables}");
    }
    let port = |variables: &str| {
        Site::new().with(&format!("{slurm} SLURM_NTASKS=2 {variables}")).plan("").first("MASTER_PORT")
    };
    assert_eq!(port("SLURM_PROCID=0"), port("SLURM_PROCID=1"));
    assert_ne!(port("SLURM_PROCID=0"), port("SLURM_PROCID=0 SLURM_JOB_ID=78"));
    Site::new().with("PMI_RANK=1 PMI_SIZE=2").dry_run("").with(2, &["--main_process_ip"]);
}

#[test]
fn mpirun_is_told_each_machines_share_and_the_collectives_variables_and_no_machine_rank() {
    let site = Site::new().with("NCCL_DEBUG=INFO SECRET=x");
    let plan = site
        .write("hosts", "a slots=2\nb slots=2")
        .plan("--cpu --num_processes 4 --num_machines 2 --machine_rank 0 --mpirun_hostfile hosts");
    let command = plan.0["workers"][0]["command"].to_string().replace("\",\"", " ");
    assert!(
        ["--npernode 2 -n 4", "-x NCCL_DEBUG", "--main_process_ip=a "].iter().all(|words| command.contains(words)),
        "{command}"
    );
    assert!(!command.contains("machine_rank") && !command.contains("SECRET"), "{command}");
}

#[test]
fn each_vendor_gets_its_mask_and_its_variables() {
    let nvidia = Site::on("nvidia");
    assert_eq!(
        nvidia.plan("").of("LOCAL_RANK OMP_NUM_THREADS TORCH_NCCL_ASYNC_ERROR_HANDLING ACCELERATE_USE_CPU"),
        "0 1 1 -|1 1 1 -"
    );
    assert_eq!(nvidia.plan("--gpu_ids 1").of("CUDA_VISIBLE_DEVICES LOCAL_RANK WORLD_SIZE"), "1 - 1");
    assert!(
        nvidia
            .plan("--nproc_per_node gpu --virtual_local_rank")
            .of("LOCAL_RANK CUDA_VISIBLE_DEVICES")
            .contains("|0 GPU-bbbb")
    );
    nvidia.run("--multi_gpu --num_processes 3", "true").with(2, &["only 2 of its cards", "--num_processes 2"]);
    nvidia.run("--nproc_per_node 3", "true").with(0, &["Warning", "only 2 of its cards"]);

    let arc = Site::on("two-arc").plan("--multi_gpu --gpu_ids 1,0");
    assert_eq!(
        arc.of("ZE_AFFINITY_MASK CCL_PROCESS_LAUNCHER CCL_LOCAL_RANK CCL_LOCAL_SIZE HASTEN_DEVICE"),
        "1,0 none 0 2 xpu|1,0 none 1 2 xpu"
    );
    // Lazy mode is a Python script's own affair.
    let gaudi = Site::on("eight-gaudi").with("PT_HPU_LAZY_MODE=1").plan("--gpu_ids 6,2");
    assert_eq!(gaudi.of("HABANA_VISIBLE_MODULES HLS_MODULE_ID PT_HPU_LAZY_MODE"), "6,2 6 -|6,2 2 -");
    assert_eq!(Site::new().plan("--nproc_per_node hpu --simulate").of("HLS_MODULE_ID HASTEN_SIMULATE"), "0 1|1 1");
}

#[test]
fn workers_on_the_cpu_share_out_its_physical_cores() {
    let with_cores = |site: Site| {
        let cpus = site.machine.path().join("sys/devices/system/cpu");
        for processor in 0..8 {
            let topology = cpus.join(format!("cpu{processor}/topology"));
            std::fs::create_dir_all(&topology).unwrap();
            std::fs::write(topology.join("thread_siblings_list"), format!("{},{}", processor % 4, processor % 4 + 4))
                .unwrap();
        }
        std::fs::write(cpus.join("online"), "0-7\n").unwrap();
        site
    };
    for (variables, flags, threads, second) in [
        ("", "--num_processes 2", "2|2", "[2,6,3,7]"),
        ("", "--nproc_per_node cpu", "1|1|1|1", "[1,5]"),
        ("", "--num_processes 5", "1|1|1|1|1", "[]"),
        ("", "--num_processes 2 --num_cpu_threads_per_process 3", "3|3", "[]"),
        ("OMP_NUM_THREADS=1", "--num_processes 2", "-|-", "[2,6,3,7]"),
    ] {
        let plan = with_cores(Site::new()).with(variables).plan(flags);
        assert_eq!(
            (&*plan.of("OMP_NUM_THREADS"), &*plan.0["workers"][1]["cpus"].to_string()),
            (threads, second),
            "{flags}"
        );
    }

    let live = Site::new().with("HASTEN_MACHINE=");
    let planned = live.plan("--cpu --num_processes 2").0["workers"][1]["cpus"].as_array().unwrap().len();
    let bound =
        live.run("--cpu --num_processes 2", "[ $RANK = 0 ] || env -u OMP_NUM_THREADS nproc").with(0, &[]).stdout;
    assert!(planned == 0 || bound.trim() == planned.to_string(), "{bound} processors, and not {planned}");
}

#[test]
fn what_cannot_be_done_is_refused_by_name_and_starts_nothing() {
    for (flags, words) in [
        ("--tpu", "TPU"),
        ("--aws_access_key_id x", "SageMaker"),
        ("--nnodes 1:4", "elastic membership"),
        ("--nnodes 2 --rdzv_backend etcd", "elastic membership"),
        ("--multi_gpu --num_processes 2", "no accelerator was found"),
        ("--nproc_per_node xpu", "no Intel GPU was found"),
        ("--gpu_ids 0,1", "--gpu_ids needs an accelerator"),
        ("--cpu --multi_gpu", "cannot be used together"),
        ("--num_processes 0", "at least 1"),
        ("--num_processes 3 --num_machines 2", "multiple of 2"),
        ("--num_processes 4 --nproc_per_node 3", "disagree"),
        ("--num_machines 2", "--main_process_ip"),
        ("--num_machines 2 --main_process_ip a --machine_rank 2", "rank is 2"),
        ("--num_machines 2 --main_process_ip a --main_process_port 0", "never meet"),
        ("--master_port 70000", "not a port"),
        ("--gpu_ids 0,0", "different cards"),
        ("--tee 4", "--tee"),
        ("--mixed_precision fp4", "bf16"),
        ("--num_proceses 2", "--num"),
        ("--use_fsdp --fsdp_sync_module_states false", "fsdp_cpu_ram_efficient_loading"),
        ("--use_deepspeed --num_machines 2 --main_process_ip a --deepspeed_hostfile hosts", "pdsh"),
    ] {
        let site = Site::new();
        site.run(flags, "touch started").with(2, &[words]);
        assert!(!site.path("started").exists(), "{flags}");
    }
    let warnings = Site::new().plan("--zero_stage 3 --numa_binding node").warnings().join("\n");
    assert!(
        warnings.contains("no effect without --use_deepspeed") && warnings.contains("--numa_binding"),
        "{warnings}"
    );
}
