//! Which cards are found, ranked and refused on recorded machines.

#[path = "../../../tests/machines/mod.rs"]
mod machines;

use std::os::unix::fs::PermissionsExt;

use hasten_hardware::DeviceKind::{self, Cpu, Cuda, Hpu, Mps, Xpu};
use hasten_hardware::Host;
use hasten_hardware::internal::{Card, Layer, Obstacle, Seat, Support, candidates, visible_cards};

struct Machine(tempfile::TempDir);

impl Machine {
    fn new(name: &str) -> Self {
        Self::without(name, &[])
    }

    fn without(name: &str, missing: &[&str]) -> Self {
        Self(machines::unpack(name, missing))
    }

    fn host(&self, variables: &[(&str, &str)]) -> Host {
        variables.iter().fold(Host::at(self.0.path()), |host, (name, value)| host.with_variable(name, value))
    }

    fn cards(&self, kind: DeviceKind, variables: &[(&str, &str)]) -> Vec<Card> {
        visible_cards(&self.host(variables), kind).unwrap()
    }

    #[track_caller]
    fn refuses(&self, kind: DeviceKind, variables: &[(&str, &str)], layer: Layer, words: &str) {
        let obstacle: Obstacle = visible_cards(&self.host(variables), kind).unwrap_err();
        assert!(obstacle.layer == layer && obstacle.to_string().contains(words), "{obstacle}");
    }

    /// Each kind in the automatic order, with its count of cards or why it is passed over.
    fn order(&self, variables: &[(&str, &str)]) -> Vec<(DeviceKind, Result<usize, Layer>)> {
        let all = candidates(&self.host(variables)).into_iter();
        all.map(|each| (each.kind, each.cards.map(|cards| cards.len()).map_err(|obstacle| obstacle.layer))).collect()
    }
}

fn ids(cards: &[Card]) -> Vec<&str> {
    cards.iter().map(|card| card.id.as_deref().unwrap()).collect()
}

#[test]
fn a_cpu_only_machine_has_no_candidate_whatever_the_vendors_variables_say() {
    let machine = Machine::new("cpu-only");
    assert_eq!(machine.order(&[("PT_HPU_LAZY_MODE", "1"), ("HABANA_VISIBLE_MODULES", "9")]), []);
    for kind in [Cuda, Mps, Xpu, Hpu] {
        machine.refuses(kind, &[], Layer::Hardware, "`hasten env` lists");
    }
}

#[test]
fn a_processor_is_native_in_what_its_flags_and_onednn_allow() {
    let support = |machine: &str, ceiling| {
        let card = Machine::new(machine).cards(Cpu, &[("ONEDNN_MAX_CPU_ISA", ceiling)]).remove(0);
        [card.bf16, card.fp16].map(|support| support == Support::Native)
    };
    assert_eq!(support("cpu-only", ""), [true, true]);
    assert_eq!(support("cpu-only", "avx512_core_bf16"), [true, false]);
    assert_eq!(support("cpu-only", "AVX2"), [false, false]);
    assert_eq!([support("amd", "ALL"), support("nvidia", "")], [[true, false], [false, false]]);
}

#[test]
fn nvidia_cards_come_from_the_tool_or_else_the_bus() {
    let machine = Machine::new("nvidia");
    assert_eq!(machine.order(&[]), [(Cuda, Ok(2))]);
    let card = machine.cards(Cuda, &[]).remove(0);
    assert_eq!((&*card.name, card.memory, card.fp8), ("NVIDIA H100 80GB HBM3", Some(81_559 << 20), Support::Native));
    assert_eq!(Machine::without("nvidia", &["sys/"]).cards(Cuda, &[]).len(), 2, "a sandbox has no bus");
    let from_bus = Machine::without("nvidia", &["tools/"]).cards(Cuda, &[]);
    assert_eq!((from_bus.len(), from_bus[0].fp8), (2, Support::Native));
    Machine::without("nvidia", &["tools/", "DRIVER"]).refuses(Cuda, &[], Layer::Driver, "ubuntu-drivers install");
    Machine::without("nvidia", &["tools/", "dev/"]).refuses(Cuda, &[], Layer::Permission, "--gpus all");
}

#[test]
fn nvidias_mask_is_read_as_its_runtime_does() {
    let machine = Machine::new("nvidia");
    let shown = |mask| {
        let cards = machine.cards(Cuda, &[("CUDA_VISIBLE_DEVICES", mask)]);
        ids(&cards).iter().map(|id| &id[4..5]).collect::<String>()
    };
    assert_eq!(["1,0", "GPU-bbbb", "0,7,1", " 1 ,x"].map(shown), ["ba", "b", "a", "b"]);
    for mask in ["", "-1", "0,0", "2"] {
        machine.refuses(Cuda, &[("CUDA_VISIBLE_DEVICES", mask)], Layer::Mask, "unset CUDA_VISIBLE_DEVICES");
    }
}

#[test]
fn unlike_nvidia_cards_are_numbered_newest_first_and_a_mig_slice_is_not_its_whole_card() {
    let machine = Machine::new("nvidia-unlike");
    let first = |order| machine.cards(Cuda, &[("CUDA_VISIBLE_DEVICES", "0"), ("CUDA_DEVICE_ORDER", order)]).remove(0);
    assert_eq!([first("FASTEST_FIRST").name, first("PCI_BUS_ID").name], ["NVIDIA H100 PCIe", "Tesla T4"]);
    let memory: Vec<_> = machine.cards(Cuda, &[]).iter().map(|card| card.memory).collect();
    assert_eq!(memory, [Some(81_559 << 20), None, Some(15_360 << 20)]);
    assert_eq!(ids(&machine.cards(Cuda, &[("CUDA_VISIBLE_DEVICES", "MIG-1,MIG-2")])), ["MIG-1", "MIG-2"]);
}

#[test]
fn under_wsl_the_vendors_tools_give_the_cards_and_the_driver() {
    let machine = Machine::without("wsl", &["rocminfo"]);
    let card = machine.cards(Cuda, &[]).remove(0);
    let obstacle = (card.build.wheel.as_ref().unwrap().check)(&machine.host(&[]), &card).unwrap_err();
    assert!(obstacle.to_string().contains("driver is version 560"), "{obstacle}");

    let cards = Machine::without("wsl", &["nvidia-smi"]).cards(Cuda, &[]);
    assert_eq!((cards.len(), cards[0].build.name, cards[0].fp8), (1, "rocm", Support::Native));
    assert_eq!(Machine::without("wsl", &["tools/"]).order(&[]), []);
}

#[test]
fn pytorchs_defaults_change_only_where_that_works_and_the_user_has_not_chosen() {
    const ATTENTION: &str = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL";
    let defaults = |name, variables: &[(&str, &str)]| {
        let machine = Machine::new(name);
        (Cuda.vendor().default_environment)(&machine.host(variables), &machine.cards(Cuda, variables)[0])
    };
    assert_eq!(defaults("nvidia", &[]), [("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")]);
    assert_eq!(defaults("nvidia", &[("PYTORCH_CUDA_ALLOC_CONF", "")]), []);
    assert_eq!(defaults("nvidia", &[("PYTORCH_ALLOC_CONF", "max_split_size_mb:128")]), []);
    assert_eq!(defaults("wsl", &[]), []);
    assert_eq!(defaults("amd", &[]), [(ATTENTION, "1")]);
    assert_eq!(defaults("amd", &[(ATTENTION, "0")]), []);

    let machine = Machine::new("nvidia");
    for (name, count) in [("NVIDIA A40-48C", 0), ("GRID T4-8Q", 0), ("NVIDIA A100-SXM4-80GB", 1)] {
        let mut card = machine.cards(Cuda, &[]).remove(0);
        card.name = name.to_owned();
        assert_eq!((Cuda.vendor().default_environment)(&machine.host(&[]), &card).len(), count, "{name}");
    }
}

#[test]
fn an_integrated_gpu_never_wins_over_a_discrete_card() {
    const LAPTOP: &str = "nvidia-beside-integrated";
    let passed_over = (Xpu, Err(Layer::Preference));
    assert_eq!(Machine::new(LAPTOP).order(&[]), [(Cuda, Ok(1)), passed_over]);
    assert_eq!(Machine::new(LAPTOP).order(&[("CUDA_VISIBLE_DEVICES", "")]), [(Cuda, Err(Layer::Mask)), passed_over]);
    assert_eq!(Machine::without(LAPTOP, &["nvidia"]).order(&[]), [(Cuda, Err(Layer::Driver)), passed_over]);
    assert_eq!(Machine::new(LAPTOP).cards(Xpu, &[])[0].name, "Intel Arc integrated GPU", "it can still be named");
    assert_eq!(Machine::without(LAPTOP, &["nvidia", "0000:01"]).order(&[]), [(Xpu, Ok(1))]);
    assert_eq!(Machine::without("two-arc", &["0000:03", "0000:08"]).order(&[]), [passed_over], "it is too old");
}

#[test]
fn two_arc_cards_keep_their_own_quirks_and_hide_the_integrated_one() {
    let machine = Machine::new("two-arc");
    assert_eq!(machine.order(&[]), [(Xpu, Ok(2))]);
    let facts = |card: &Card| (card.name.clone(), card.float64, card.largest_allocation.is_some());
    let (b580, a770) = (
        ("Intel(R) Arc(TM) B580 Graphics".to_owned(), true, false),
        ("Intel(R) Arc(TM) A770 Graphics".to_owned(), false, true),
    );
    assert_eq!(machine.cards(Xpu, &[]).iter().map(facts).collect::<Vec<_>>(), [b580, a770.clone()]);
    assert_eq!(machine.cards(Xpu, &[("ZE_AFFINITY_MASK", "1")]).iter().map(facts).collect::<Vec<_>>(), [a770]);
    machine.refuses(Xpu, &[("ZE_AFFINITY_MASK", "5")], Layer::Mask, "ZE_AFFINITY_MASK=5");
    Machine::without("two-arc", &["DRIVER"]).refuses(Xpu, &[], Layer::Driver, "apt install");
    Machine::without("two-arc", &["renderD129", "renderD130"]).refuses(Xpu, &[], Layer::Driver, "only the integrated");
}

#[test]
fn a_device_file_that_the_user_may_not_open_names_the_group_to_join() {
    let machine = Machine::new("two-arc");
    for node in std::fs::read_dir(machine.0.path().join("dev/dri")).unwrap() {
        std::fs::set_permissions(node.unwrap().path(), std::fs::Permissions::from_mode(0o440)).unwrap();
    }
    let as_a_plain_user = || {
        #[cfg(target_os = "linux")]
        if rustix::process::getuid().is_root() {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65_534)).unwrap();
        }
        machine.refuses(Xpu, &[], Layer::Permission, "sudo usermod -aG $(stat -c %G /dev/dri/renderD129) $USER");
    };
    std::thread::scope(|scope| scope.spawn(as_a_plain_user).join().unwrap());
}

#[test]
fn eight_gaudi_cards_are_masked_and_seated_by_module_id() {
    const MASK: &str = "HABANA_VISIBLE_MODULES";
    for machine in [Machine::without("eight-gaudi", &["tools/"]), Machine::without("eight-gaudi", &["/module_id"])] {
        assert_eq!(ids(&machine.cards(Hpu, &[])).concat(), "01234567");
        assert_eq!(machine.order(&[(MASK, "6,2,3")]), [(Hpu, Ok(3))]);
        let cards = machine.cards(Hpu, &[(MASK, "6,2,3")]);
        assert_eq!(
            (ids(&cards), &*cards[0].address, &*cards[0].name),
            (vec!["6", "2", "3"], "0000:33:00.0", "Gaudi 2")
        );
        machine.refuses(Hpu, &[(MASK, "0,8")], Layer::Setting, "module `8`");
    }

    let machine = Machine::new("eight-gaudi");
    let module = |variables: &[(&str, &str)], local_rank: usize, local_size| {
        let cards = machine.cards(Hpu, variables);
        let seat = Seat { card_name: "", card_id: cards[local_rank].id.as_deref(), local_rank, local_size };
        (Hpu.vendor().environment)(&machine.host(variables), &seat).first().map(|(name, id)| format!("{name}={id}"))
    };
    assert_eq!(module(&[(MASK, "6,2,3")], 1, 3).unwrap(), "HLS_MODULE_ID=2");
    assert_eq!(module(&[], 5, 8).unwrap(), "HLS_MODULE_ID=5");
    assert_eq!([module(&[], 0, 1), module(&[("HLS_MODULE_ID", "4")], 1, 2)], [None, None]);
    machine.refuses(Hpu, &[("PT_HPU_LAZY_MODE", "1")], Layer::Setting, "PT_HPU_LAZY_MODE=0");
    Machine::without("eight-gaudi", &["/dev = "]).refuses(Hpu, &[], Layer::Driver, "habanalabs-installer.sh");
}

#[test]
fn gaudis_fused_attention_is_refused_except_to_a_python_program() {
    let machine = Machine::new("eight-gaudi");
    for (switch, on, off) in [("PT_HPU_USE_OVERRIDE_ATEN_SDPA", "1", "0"), ("PT_HPU_USE_ATEN_SDPA", "False", "True")] {
        machine.refuses(Hpu, &[(switch, on)], Layer::Setting, &format!("unset {switch}"));
        assert_eq!(machine.cards(Hpu, &[(switch, off)]).len(), 8);
        assert!(visible_cards(&machine.host(&[(switch, on)]).marking_steps(), Hpu).is_ok());
    }
}

#[test]
fn an_amd_card_gets_the_rocm_build_and_its_own_mask() {
    let machine = Machine::new("amd");
    let cards = machine.cards(Cuda, &[("CUDA_VISIBLE_DEVICES", "5"), ("HIP_VISIBLE_DEVICES", "0")]);
    assert_eq!((cards.len(), cards[0].build.library, cards[0].fp8), (1, Some("libtorch_hip"), Support::Native));
    machine.refuses(Cuda, &[("ROCR_VISIBLE_DEVICES", "")], Layer::Mask, "ROCR_VISIBLE_DEVICES");
    assert_eq!(Machine::without("amd", &["0000:0c"]).order(&[]), [(Cuda, Err(Layer::Preference))]);
}

#[test]
fn a_mac_offers_its_gpu() {
    let card = Machine::new("apple").cards(Mps, &[]).remove(0);
    assert_eq!((&*card.name, card.bf16, card.float64), ("Apple M1 Pro", Support::Emulated, false));
    assert_eq!(Machine::new("apple").order(&[]), [(Mps, Ok(1))]);
}
