//! A job on one machine listens on loopback only.

use super::*;

/// `127.0.0.1` and `::1`, as `/proc/net` writes them.
const LOOPBACK: [&str; 2] = ["0100007F", "00000000000000000000000001000000"];

/// The addresses on which this process itself listens.
fn listening(process: &Child) -> Vec<String> {
    let folder = PathBuf::from(format!("/proc/{}", process.id()));
    let files = std::fs::read_dir(folder.join("fd")).unwrap().flatten();
    let own: Vec<_> = files.filter_map(|file| std::fs::read_link(file.path()).ok()).collect();
    let tables = ["net/tcp", "net/tcp6"].map(|name| std::fs::read_to_string(folder.join(name)).unwrap_or_default());
    let mut addresses = Vec::new();
    for line in tables.iter().flat_map(|table| table.lines().skip(1)) {
        let fields: Vec<_> = line.split_whitespace().collect();
        if fields[3] == "0A" && own.contains(&format!("socket:[{}]", fields[9]).into()) {
            addresses.push(fields[1].split(':').next().unwrap().to_owned());
        }
    }
    addresses
}

#[test]
fn workers_on_one_machine_keep_to_loopback_whatever_the_cluster_s_variables_say() {
    let of_torchrun: (&[_], &[_]) = (&["RANK", "LOCAL_RANK"], &[("WORLD_SIZE", "2"), ("LOCAL_WORLD_SIZE", "2")]);
    let of_slurm: (&[_], &[_]) = (
        &["SLURM_PROCID", "SLURM_LOCALID"],
        &[("SLURM_JOB_ID", "1"), ("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_STEP_NUM_NODES", "1")],
    );
    for (rank_variables, sizes) in [of_torchrun, of_slurm] {
        let scratch = Scratch::new();
        let port = ports::free_port();
        let mut ranks = ["0", "1"].map(|rank| {
            let mut command = scratch.command(&format!("{CHAT} --output out --max-steps 1000000 --timeout 60"));
            command.envs(rank_variables.iter().map(|name| (name, rank))).envs(sizes.iter().copied());
            // `127.1` stands for a machine's name: it is no literal address, and reaches nothing else.
            spawn(command.envs([("MASTER_ADDR", "127.1"), ("MASTER_PORT", &port), ("GLOO_SOCKET_IFNAME", "absent0")]))
        });
        scratch.wait_for_steps("out", 1, &mut ranks[0]);
        let addresses: Vec<_> = ranks.iter().flat_map(listening).collect();
        for rank in &mut ranks {
            rank.kill().and_then(|()| rank.wait()).unwrap();
        }
        assert!(addresses.len() >= 3, "expected the store and each rank's Gloo: {addresses:?}");
        assert!(addresses.iter().all(|address| LOOPBACK.contains(&address.as_str())), "{addresses:?}");
    }
}
