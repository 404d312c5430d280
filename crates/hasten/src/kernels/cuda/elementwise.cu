// Rotary positions and dropout.

// Turns feature `i` of each head with feature `i + pairs`, and copies any later ones. `direction` is -1 in backward.
template <class T>
KERNEL rotate(const T* input, int64 token_stride, const float* cosines, const float* sines, T* output, int64 tokens,
              int64 heads, int64 head_dim, int64 pairs, float direction) {
  FOR_EACH_ITEM(item, tokens * heads * vectors_in(pairs)) {
    const auto [row, column] = Place(item, pairs);
    const int64 token = uint32(row) / uint32(heads);
    const T* const head = input + token * token_stride + (row - token * heads) * head_dim;
    T* const turned = output + row * head_dim;

    const int64 count = pairs - column;
    const Floats cosine = load(cosines + token * pairs + column, count);
    const Floats sine = load(sines + token * pairs + column, count);
    const Floats first = load(head + column, count);
    const Floats second = load(head + pairs + column, count);
    Floats new_first, new_second;
    FOR_EACH_LANE(lane) {
      new_first[lane] = first[lane] * cosine[lane] - second[lane] * sine[lane] * direction;
      new_second[lane] = second[lane] * cosine[lane] + first[lane] * sine[lane] * direction;
    }
    store(turned + column, count, new_first);
    store(turned + pairs + column, count, new_second);

    for (int64 rest = 2 * pairs + column; rest < head_dim; rest += vectors_in(pairs) * kLanes) {
      store_vector(turned + rest, head_dim - rest, load_vector(head + rest, head_dim - rest));
    }
  }
}

// An element is dropped if the wrapping product of its keys is below the threshold. Backward is the same call.
template <class T>
KERNEL dropout(const T* input, const uint32* row_keys, const uint32* column_keys, T* output, int64 rows, int64 width,
               int64 site_key, int64 threshold, float factor) {
  FOR_EACH_ITEM(item, rows * vectors_in(width)) {
    const auto [row, column] = Place(item, width);
    const uint32 row_key = row_keys[row] * uint32(site_key);
    const Vector<uint32> keys = load_vector(column_keys + column, width - column);
    Floats values = load(input + row * width + column, width - column);
    FOR_EACH_LANE(lane) values[lane] *= int(row_key * keys.lanes[lane]) < int(threshold) ? 0 : factor;
    store(output + row * width + column, width - column, values);
  }
}
