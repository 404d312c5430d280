//! Detection on made-up `sys` and `proc` trees.

use hasten_hardware::{DeviceKind, Host};

fn machine(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (file, content) in files {
        let path = root.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    root
}

#[test]
fn a_card_is_recognised_by_vendor_and_class() {
    for (vendor, class, expected) in [
        ("0x10de\n", "0x030200\n", Some(DeviceKind::Cuda)),
        ("0x8086\n", "0x030000\n", Some(DeviceKind::Xpu)),
        ("0x1da3\n", "0x120000\n", Some(DeviceKind::Hpu)),
        ("0x8086\n", "0x020000\n", None),
    ] {
        let root = machine(&[
            ("sys/bus/pci/devices/0/vendor", vendor),
            ("sys/bus/pci/devices/0/class", class),
            ("sys/bus/pci/devices/0/device", "0x1020\n"),
        ]);
        let host = Host::at(root.path());
        assert_eq!([DeviceKind::Cuda, DeviceKind::Xpu, DeviceKind::Hpu].into_iter().find(|k| host.has(*k)), expected);
        assert!(host.has(DeviceKind::Cpu));
    }
}

#[test]
fn memory_is_the_tightest_limit_above_the_process() {
    let total = ("proc/meminfo", "MemTotal:    8000 kB\nMemFree: 1 kB\n");
    let memory = |files: &[(&str, &str)]| Host::at(machine(files).path()).memory();
    assert_eq!(memory(&[]), None);
    assert_eq!(memory(&[total]), Some(8_192_000));
    let nested = [("sys/fs/cgroup/job/memory.max", "5000\n"), ("sys/fs/cgroup/job/step/memory.max", "max\n")];
    assert_eq!(memory(&[total, ("proc/self/cgroup", "0::/job/step\n"), nested[0], nested[1]]), Some(5000));
    let version_one = ("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
    assert_eq!(memory(&[total, ("proc/self/cgroup", "4:memory:/docker/a\n"), version_one]), Some(700));
}
