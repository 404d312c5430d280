//! Sizes: of memory as people write it, and of tensors on a device that compiles each new shape.

/// The least of 16, 24, 32, 48, 64, 96 and so on that holds `size`. So at most a third of a large tensor is padding.
pub fn round_size(size: usize) -> usize {
    let power = size.max(16).next_power_of_two();
    if power > 16 && size <= power / 4 * 3 { power / 4 * 3 } else { power }
}

/// The bytes in a text such as `200MB`, `1.5GiB` or `4096`.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let unit = unit.strip_suffix('B').unwrap_or(&unit);
    let (prefix, base) = match unit.strip_suffix('I') {
        Some(prefix) if !prefix.is_empty() => (prefix, 1024.0_f64),
        _ => (unit, 1000.0),
    };
    if let Ok(number) = number.trim().parse::<f64>()
        && let Some(power) = ["", "K", "M", "G", "T"].iter().position(|known| *known == prefix)
    {
        let bytes = number * base.powi(power as i32);
        if (1.0..1e18).contains(&bytes) {
            return Ok(bytes.round() as u64);
        }
    }
    Err("it must be a size such as 200MB or 16GiB".to_owned())
}

/// Bytes for people to read, such as `1.5 GB`.
pub fn format_bytes(bytes: u64) -> String {
    let unit = [(1e9, "GB"), (1e6, "MB")].into_iter().find(|(size, _)| bytes as f64 >= *size);
    let (size, name) = unit.unwrap_or((1e3, "kB"));
    format!("{:.1} {name}", bytes as f64 / size)
}
