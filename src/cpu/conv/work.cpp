#include "cpu/conv/work.h"

#include <cmath>
#include <numeric>

#include "cpu/conv/microkernel.h"
#include "cpu/conv/scatter.h"
#include "cpu/conv/winograd/tiles.h"
#include "cpu/partial_vectors.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

double parts(double whole, double part) { return std::ceil(whole / part); }

// Some positions of an image, as rows of evenly spaced ones.
struct Rows {
  double count, width, step = 1;
  double joined = width;  // how many of them follow one another in both the image and the stage
};

class Counter {
 public:
  explicit Counter(const ConvProblem& p)
      : p_(p),
        backward_(p.pass == Pass::kBackwardData),
        lanes_(lanes_of(p.dtype)),
        groups_(p.groups),
        x_{p.x_order, 1.0 * p.channels, 1.0 * p.group_channels()},
        y_{p.y_order, 1.0 * p.filters, 1.0 * p.group_filters()},
        source_(backward_ ? y_ : x_),
        target_(backward_ ? x_ : y_),
        taps_(p.window.taps()),
        outputs_(1.0 * p.batch * p.window.outputs()),
        targets_(backward_ ? 1.0 * p.batch * p.window.inputs() : outputs_) {
    for (const Axis& a : p.window.axes) {
      phases_ *= backward_ ? std::min(a.stride, a.input) : 1;
      tapped_phases_ *= backward_ ? std::min({a.stride, a.input, a.kernel}) : 1;
      taps_per_target_ *= backward_ ? 1.0 * a.kernel / a.stride : a.kernel;
      // Taps so far apart are staged one by one.
      if (a.dilation > 4.0 * a.stride * cells(a)) blocks_ *= a.kernel;
    }
  }

  Work count(Method method) {
    const bool makes_w = p_.pass == Pass::kBackwardWeight, lanewise = method == Method::kDepthwise;
    switch (method) {
      case Method::kScatter:
        scatter();
        break;
      case Method::kDot:
        makes_w ? dot_weights() : dot_data();
        break;
      case Method::kThin:
        makes_w ? thin_weights() : thin_data();
        break;
      case Method::kWinograd:
        winograd();
        break;
      default:
        makes_w ? panel_weights(lanewise) : panel_data(lanewise);
    }
    return work_;
  }

 private:
  struct ChannelLayout {
    Order order;
    double channels, in_group;

    bool is_planar() const { return order == Order::kChannelsFirst || channels == 1; }
  };

  // ---- Geometry (tiling.h) ----

  double cells(const Axis& a) const { return backward_ ? ceil_div(a.input, a.stride) : a.output; }
  double halo(const Axis& a) const {
    return std::min<double>((a.span() - 1) / a.stride, cells(a) * (parts(a.kernel, a.stride) - 1));
  }
  // How many remainders by the stride the taps of an axis have.
  double slots(const Axis& a) const {
    return backward_ ? 1 : std::min(a.kernel, a.stride / std::gcd(a.stride, a.dilation));
  }
  bool is_sorted(const Axis& a, bool as_lines) const { return as_lines || a.span() < a.stride; }
  double gathers(bool as_lines) const {
    double count = 1;
    for (const Axis& a : p_.window.axes) count *= is_sorted(a, as_lines) ? slots(a) : 1;
    return count;
  }
  // What a pass stages of its source (load.h).
  Rows staged(bool as_lines) const {
    const auto step = [&](const Axis& a) -> double {
      return backward_ ? 1 : is_sorted(a, as_lines) ? a.stride : std::gcd(a.stride, a.dilation);
    };
    const auto extent = [&](const Axis& a) {
      if (backward_ || is_sorted(a, as_lines)) return cells(a) + halo(a);
      return std::min((a.source(a.output - 1, a.kernel - 1) + a.before) / step(a) + 1,
                      2.0 * a.output * a.kernel);
    };
    const auto& [depth, height, width] = p_.window.axes;
    const double count = gathers(as_lines) * p_.batch * extent(depth) * extent(height);
    const double length = backward_ ? width.output : parts(width.input, step(width));
    Rows rows{count, std::min(extent(width), length), step(width)};
    if (extent(width) == length && step(height) == 1) rows.joined *= extent(height);
    return rows;
  }
  // A whole image, or with `in_phases` each phase of it in turn.
  Rows whole(int64_t Axis::* length, bool in_phases = false) const {
    const auto& [depth, height, width] = p_.window.axes;
    const double count = 1.0 * p_.batch * (depth.*length) * (height.*length);
    const double step = in_phases ? std::min(width.stride, width.*length) : 1;
    if (step > 1) return {count * step, width.*length / step, step};
    return {count, 1.0 * (width.*length), 1, count / p_.batch * (width.*length)};
  }
  Rows all_targets(bool in_phases = false) const {
    return whole(backward_ ? &Axis::input : &Axis::output, backward_ && in_phases);
  }
  // How many groups an item copies at once, if it bundles them.
  double bundle() const {
    const auto [fewer, more] = std::minmax(x_.in_group, y_.in_group);
    const double most = std::floor(std::min(32 / fewer, 64 / more));
    return x_.is_planar() && y_.is_planar() ? 1 : std::clamp(most, 1.0, groups_);
  }
  double vectors(double elements) const { return parts(elements, lanes_); }

  // ---- Copies (strided.h) ----

  double line_length() const { return 16 * lanes_ / kLanes<float>; }
  double shortest_run() const { return line_length() / 4; }

  // Between an image and a stage, `at_once` of its channels at a time.
  void copy(const ChannelLayout& image, double at_once, const Rows& rows, bool is_stage_planar,
            bool writes, double times = 1) {
    const double pieces = times * image.channels / at_once, line = line_length();
    const double positions = rows.count * rows.width, longest_step = writes ? 1 : 3;
    const auto tile = [&](double side) {
      return std::min(lanes_, std::exp2(std::floor(std::log2(side))));
    };
    const double runs = positions / rows.joined;
    if (image.is_planar() && is_stage_planar && rows.step <= longest_step &&
        rows.joined >= shortest_run()) {
      work_[kCopied] += pieces * at_once * runs * parts(rows.joined, tile(rows.joined)) * rows.step;
    } else if (!image.is_planar() && !is_stage_planar && at_once >= shortest_run()) {
      work_[kCopied] += pieces * positions * parts(at_once, tile(at_once));
    } else if (const double side = std::min(at_once, rows.joined);
               image.is_planar() != is_stage_planar && side >= shortest_run() &&
               (!image.is_planar() || rows.step <= std::min(longest_step, 2.0))) {
      const double n = tile(side);
      work_[kTransposed] += pieces * runs * parts(rows.joined, n) * parts(at_once, n) * n;
    } else {
      work_[kSingles] += pieces * at_once * positions;
    }
    // Idle lanes are filled with zeros.
    if (!is_stage_planar && !writes && at_once < lanes_) work_[kSums] += pieces * positions;
    work_[kLines] += image.is_planar()
                         ? pieces * at_once * positions * std::min(rows.step / line, 1.0)
                         : pieces * positions *
                               std::min(parts(at_once, line), image.channels * rows.step / line);
  }

  // Between w and panels, which have the target's channels in their lanes. A panel takes so many of
  // a channel's `neighbours` among the taps at once.
  void copy_weights(double lanes_filled, double neighbours, double times) {
    const bool is_last = p_.w_order == Order::kChannelsLast && x_.in_group > 1;
    const double all = y_.channels * x_.in_group * taps_;
    if (backward_ && x_.in_group > 1 && (is_last || taps_ == 1)) {
      copy({Order::kChannelsLast, lanes_filled}, lanes_filled, {all / lanes_filled, 1}, false,
           false, times);
    } else {
      const double run = is_last ? x_.in_group : neighbours;
      if (run == 1) work_[kStrayWeights] += all * times * std::min(taps_ / line_length(), 1.0);
      copy({Order::kChannelsFirst, lanes_filled}, lanes_filled, {all / lanes_filled / run, run},
           false, false, times);
    }
  }

  // ---- The algorithms ----
  //
  // Bare numbers are the sizes of boxes and blocks that each one's own planning aims at.

  void panel_data(bool lanewise) {
    const double groups = lanewise ? 1 : groups_, made = target_.channels / groups;
    const double width = vectors(made), panels = parts(width, kPanelVectors);
    const double terms = source_.in_group * taps_per_target_;
    const double boxes = parts(
        targets_ / phases_, std::min(1024.0, 40e3 / phases_ / std::min(width * lanes_, 64.0) + 16));
    work_[kProducts] = groups * targets_ * terms * width;
    work_[lanewise ? kLoads : kBroadcasts] =
        groups * targets_ * terms * (lanewise ? width : panels);
    work_[kSums] = groups * targets_ * width * (blocks_ + terms / kRun);
    work_[kCalls] = groups * boxes * (gathers(false) + tapped_phases_) * blocks_ *
                    (lanewise ? panels : parts(made, 256));
    work_[kCalls] += 2 * groups * panels * tapped_phases_;  // to pack the weights
    const double read =
        lanewise ? std::min(groups_, source_.is_planar() ? 16.0 : 128.0) : source_.in_group;
    copy(source_, read, staged(false), !lanewise && source_.is_planar(), false,
         lanewise ? 1 : parts(made, 256));
    if (target_.is_planar() || (kHasMaskedMoves ? made < lanes_ : std::fmod(made, lanes_) > 0))
      copy(target_, made, all_targets(), false, true);
    copy_weights(made, phases_ > 1 ? 1 : backward_ ? taps_ : terms, 1);
    work_[kWeights] = groups * width * source_.in_group * taps_ * boxes;
  }

  void dot_data() {
    const double made = target_.in_group, sums = groups_ * targets_ * made;
    const double terms = vectors(source_.in_group) * taps_per_target_,
                 channel_boxes = parts(made, 8);
    const double cell_bytes =
        kVectorBytes * std::max(vectors(source_.in_group), phases_ * made / channel_boxes);
    const double boxes = parts(targets_ / phases_, std::clamp(112e3 / cell_bytes, 24.0, 1024.0));
    work_[kProducts] = work_[kLoads] = sums * terms;
    work_[kSums] = sums * (1 + blocks_ + terms / kRun);
    work_[kCalls] =
        groups_ * boxes * blocks_ * (channel_boxes * (1 + gathers(false)) + made * tapped_phases_);
    copy(source_, source_.in_group, staged(false), false, false, channel_boxes);
    copy(target_, made / channel_boxes, all_targets(), true, true);
    work_[kSingles] += y_.channels * x_.in_group * taps_;
    work_[kWeights] = groups_ * made * terms * phases_ * boxes;
  }

  // Into how many chunks a weight gradient cuts its outputs, if its weights make so many items.
  double chunks(double items) const {
    return std::clamp(std::min(32 / items, outputs_ / 256), 1.0, 32.0);
  }

  void panel_weights(bool lanewise) {
    const double groups = lanewise ? 1 : groups_, filters = y_.channels / groups;
    const double width = vectors(filters), panels = parts(width, kPanelVectors);
    const double rows = x_.in_group * taps_, row_blocks = std::max(parts(rows, 512), blocks_);
    const double filter_blocks = parts(filters, 128), items = groups * row_blocks * filter_blocks;
    work_[kProducts] = groups * outputs_ * rows * width;
    work_[lanewise ? kLoads : kBroadcasts] = groups * outputs_ * rows * (lanewise ? width : panels);
    work_[kSums] = groups * parts(outputs_, kRun) * rows * width;
    work_[kCalls] = groups * row_blocks * (panels + gathers(false)) *
                    std::max(parts(outputs_, 512), chunks(items));
    const bool is_narrow = groups_ == 1 && x_.channels <= kNarrowPixel;
    const bool is_planar = !lanewise && (x_.is_planar() || (taps_ > 1 && !is_narrow));
    copy(x_, lanewise ? std::min(groups_, x_.is_planar() ? 64.0 : 128.0) : bundle() * x_.in_group,
         staged(false), is_planar, false, lanewise ? 1 : filter_blocks);
    copy(y_, filters / panels, all_targets(), false, false, row_blocks);
    copy_weights(filters, rows, chunks(items));
    work_[kWeights] = groups * rows * width * chunks(items);
  }

  void dot_weights() {
    const double rows = vectors(x_.in_group) * taps_, filter_blocks = parts(y_.in_group, 8);
    const double row_blocks = std::max(parts(rows, 512), blocks_),
                 items = groups_ * row_blocks * filter_blocks;
    const double run = std::clamp(80e3 / kVectorBytes / vectors(x_.in_group), 24.0, 512.0);
    const double boxes = std::max(parts(outputs_, run), chunks(items));
    // Fewer than eight rows wait for each other's additions.
    work_[kProducts] = work_[kLoads] = y_.channels * outputs_ * std::max(rows, 4.0);
    work_[kSums] = y_.channels * rows * (boxes + outputs_ / kRun);
    work_[kCopied] = y_.channels * outputs_ * row_blocks;
    work_[kCalls] = boxes * (items * (1 + gathers(false)) + y_.channels * row_blocks);
    copy(x_, x_.in_group, staged(false), false, false, filter_blocks);
    work_[kLines] += y_.channels * outputs_ / line_length();
    work_[kSingles] += y_.channels * x_.in_group * taps_ * chunks(items);
  }

  void thin_data() {
    const auto& [depth, height, width] = p_.window.axes;
    const double channel_boxes = parts(target_.in_group, std::max(48 / phases_, 1.0));
    const double made = target_.in_group / channel_boxes, terms = source_.in_group * taps_;
    const double together =
        channel_boxes > 1 ? 1 : std::clamp(512 / (made * phases_), 1.0, bundle());
    // A plane is one line, with its halo's columns. Planes join up if little lies between them.
    const double pitch = cells(width) + std::min(halo(width), std::max(cells(width), 64.0));
    const double plane = (cells(height) - 1) * pitch + cells(width),
                 planes = p_.batch * cells(depth);
    const double apart = (cells(height) + halo(height)) * pitch;
    const double sharing = std::min(made * tapped_phases_, 6.0);
    const double block = std::min(std::floor(6 * kPanelVectors / sharing), 8.0) * lanes_;
    const bool joins = planes > 1 && apart - plane < kLineSlack<float>;
    const double length = joins ? planes * apart : planes * parts(plane, block) * block;
    const double per_cell =
        together * std::max(std::min(source_.in_group, 16.0) * gathers(true), made * phases_);
    const double room = 28e3 * line_length() / 4 / (together * made * phases_) - 8 * lanes_;
    const double usual = std::clamp(12e3 * line_length() / 4 / per_cell, 384.0, 16e3);
    const double boxes = parts(length, std::max(std::min(usual, 0.7 * room), 16.0));
    const double line = (length + boxes * block / 2) / lanes_;
    work_[kProducts] = groups_ * line * terms * target_.in_group;
    work_[kSplitLoads] = work_[kProducts] / sharing;
    work_[kBroadcasts] = 2 * work_[kProducts] * lanes_ / block;
    work_[kSums] = groups_ * line * target_.in_group * (phases_ * (0.5 + blocks_) + terms / kRun);
    work_[kCalls] =
        groups_ / together * boxes * channel_boxes * ((1 + gathers(true)) * blocks_ + 2 * phases_);
    // Each box loads its own halo.
    const double rows = std::max(length / boxes / pitch, 1.0);
    const double overlap =
        rows < cells(height) ? (1 + halo(height) / rows) / (1 + halo(height) / cells(height)) : 1;
    copy(source_, together * source_.in_group, staged(true), true, false, channel_boxes * overlap);
    Rows targets = all_targets(true);
    if (pitch > cells(width) || phases_ > 1) targets.joined = targets.width;
    copy(target_, together * made, targets, true, true);
    const double run = p_.w_order == Order::kChannelsFirst ? taps_ : 1;
    copy({Order::kChannelsFirst, 1}, 1, {y_.channels * x_.in_group * taps_ / run, run}, true, false,
         boxes);
  }

  void thin_weights() {
    const double width = p_.window.width().output, lines = outputs_ / width;
    const double rows = x_.in_group * taps_, weights = rows * y_.channels;
    const double row_blocks = std::max(parts(rows, 512), blocks_),
                 filter_blocks = parts(y_.in_group, 4);
    const double items = groups_ / bundle() * row_blocks * filter_blocks;
    const double boxes = std::max(parts(outputs_, 4096), chunks(items)),
                 is_ragged = std::fmod(width, lanes_) > 0;
    // The last, ragged vector of each line is loaded and summed apart, which about doubles its
    // cost.
    work_[kSplitLoads] = work_[kProducts] = weights * lines * (parts(width, lanes_) + is_ragged);
    work_[kSums] = weights * boxes * (1 + 2 * is_ragged);
    work_[kCalls] = items * boxes * (1 + gathers(true) + is_ragged);
    copy(x_, bundle() * x_.in_group, staged(true), true, false, filter_blocks);
    copy(y_, bundle() * y_.in_group / filter_blocks, {lines, width}, true, false, row_blocks);
    work_[kLeftOver] = weights * chunks(items) * 8;  // to add up the lanes
  }

  void winograd() {
    double phases = 1, points = 1, subgrids = 1, tiles = p_.batch, read = 1, made = 1;
    const Axis &depth = p_.window.depth(), &width = p_.window.width();
    for (const Axis& a : p_.window.axes) {
      const int taps = ceil_div(a.kernel, a.stride),
                size = &a == &depth ? 1 : winograd::outputs_for(taps);
      const double along = parts(parts(cells(a), a.dilation), size);
      phases *= a.stride, subgrids *= a.dilation, tiles *= a.dilation * along;
      points *= &a == &depth ? 1 : winograd::points_for(taps);
      read *= 1 + (taps - 1) / (along * size), made *= size;
    }
    const bool makes_w = p_.pass == Pass::kBackwardWeight;
    const double depth_taps = ceil_div(depth.kernel, depth.stride),
                 each = groups_ * phases * points;
    const double in = vectors(source_.in_group), out = vectors(target_.in_group);
    const double terms = source_.in_group * depth_taps, weights = each * terms * out;
    const bool packs_once = !makes_w && winograd::transforms_once(weights * kVectorBytes, tiles);
    // A weight gradient transforms each image again for every block of the other's channels.
    double channels = source_.in_group, filters = makes_w ? out * lanes_ : 128;
    while (makes_w &&
           points * depth_taps * channels * (vectors(filters) + 0.5) * kVectorBytes > 800 << 10) {
      (filters > std::max(kPanelVectors * lanes_, channels) ? filters : channels) /= 2;
    }
    const double source_times = parts(target_.in_group, filters);
    const double target_times = makes_w     ? phases * parts(source_.in_group, channels)
                                : backward_ ? phases
                                            : 1;
    const double depth_halo = 1 + (depth_taps - 1) / std::min(cells(depth), 4.0);
    work_[kProducts] = weights * tiles;
    work_[kBroadcasts] = each * tiles * terms * parts(out, kPanelVectors);
    work_[kSums] = makes_w ? weights * parts(tiles, 48) : each * tiles * out;
    work_[kPoints] =
        groups_ * points * tiles * (phases * in * source_times * depth_halo + out * target_times);
    const double planes = groups_ * std::max(p_.batch * subgrids * cells(depth), tiles / 48);
    work_[kCalls] = planes * (phases * parts(source_.in_group, 32) * source_times * depth_halo +
                              parts(target_.in_group, 32) * target_times);
    work_[kCalls] += 40;  // for the guard's summary and probe
    const double length = parts(cells(width), width.dilation), rows = tiles * made / length;
    const double x_step = width.stride * width.dilation, y_step = width.dilation;
    copy(source_, std::min(source_.in_group, 32.0),
         {rows * read, length, backward_ ? y_step : x_step}, false, false, phases * source_times);
    copy(target_, std::min(target_.in_group, 32.0), {rows, length, backward_ ? x_step : y_step},
         false, !makes_w, target_times);
    const double boxes =
        makes_w
            ? std::clamp(std::min(tiles / 48, 16 / (phases * groups_ * source_times)), 1.0, 16.0)
            : parts(tiles, packs_once ? 48 : 64);
    const double packings = packs_once ? 1 : boxes;
    work_[kPoints] += weights * packings;
    copy_weights(target_.in_group, phases > 1 ? 1 : taps_ / depth.kernel, packings + !makes_w);
    // Weights that an item transforms for itself stay in its cache.
    work_[kWeights] =
        (makes_w || packs_once ? weights : groups_ * source_.in_group * taps_ * out) * boxes;
  }

  void scatter() {
    double taps = 1, additions = 1;
    for (const Axis& a : p_.window.axes) {
      const double reaching = std::max<int64_t>(scatter::reaching_taps(a).size(), 1);
      taps *= reaching, additions *= std::min<double>(reaching, a.output);
    }
    const Axis& width = p_.window.width();
    const bool is_planar = scatter::is_planar(p_);
    const double columns = groups_ * vectors(taps * x_.in_group),
                 filter_blocks = parts(y_.in_group, kRun + kRun / 8);
    const double column_blocks = parts(columns / groups_ * kVectorBytes, 2048);
    const double boxes =
        std::max(parts(outputs_, 512), targets_ * x_.in_group / column_blocks / 128e3);
    work_[kProducts] = columns * outputs_ * y_.in_group;
    work_[kBroadcasts] = groups_ * parts(columns / groups_, kPanelVectors) * outputs_ * y_.in_group;
    work_[kSums] = columns * outputs_ * filter_blocks + targets_ * x_.channels / lanes_;
    // The additions run in vectors only if channels, or taps, lie side by side.
    const double run = !is_planar ? x_.in_group : width.dilation == 1 ? width.kernel : 1;
    const double terms = outputs_ * taps * x_.channels * filter_blocks;
    run < shortest_run() ? work_[kSingles] = terms : work_[kCopied] = terms / run * vectors(run);
    work_[kCalls] = groups_ * filter_blocks * std::max(parts(outputs_, 128), boxes) *
                    (3 * column_blocks + additions);
    copy(y_, y_.in_group / filter_blocks, whole(&Axis::output), y_.is_planar(), false,
         column_blocks);
    copy(x_, x_.in_group, all_targets(), is_planar, true);
    const ChannelLayout weights{p_.w_order, x_.in_group};
    copy(weights, x_.in_group, {1.0 * y_.channels, taps}, is_planar, false, boxes);
    work_[kWeights] = columns * y_.in_group;
    work_[kCopied] += columns * y_.in_group * boxes;
  }

  const ConvProblem& p_;
  const bool backward_;
  const double lanes_, groups_;
  const ChannelLayout x_, y_, source_, target_;
  const double taps_, outputs_, targets_;
  double phases_ = 1, tapped_phases_ = 1, taps_per_target_ = 1, blocks_ = 1;
  Work work_{};
};

}  // namespace

Work work_of(Method method, const ConvProblem& p) { return Counter(p).count(method); }

}  // namespace pyconv::cpu::PYCONV_ISA
