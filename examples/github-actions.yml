# Copy to .github/workflows/ in a repository that has zcbed at its top.
name: zcbed
on: [push, pull_request]

env:
  XDG_CACHE_HOME: /tmp/cache

jobs:
  shard:
    runs-on: ubuntu-latest
    container:
      image: debian:12
      # For the taps. Without these the NICs are e1000, and the tests of virtio-net are skipped.
      options: --device /dev/net/tun --cap-add SYS_ADMIN --cap-add NET_ADMIN
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - run: host-tools/install-packages venv build && make for-run
      - id: week
        run: echo "week=$(date +%G-%V)" >> "$GITHUB_OUTPUT"
      # A cached series stays as it is, so the key changes weekly to follow Debian.
      - uses: actions/cache@v4
        with:
          path: /tmp/cache/zcbed
          key: zcbed-${{ steps.week.outputs.week }}-${{ matrix.shard }}
      - run: >
          .venv/bin/zcbed matrix examples/debian.toml
          --shard ${{ matrix.shard }}/2 --out shard-${{ matrix.shard }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: shard-${{ matrix.shard }}

  report:
    needs: shard
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      - run: pipx run --spec . zcbed report shards/* --out report
      - if: always()
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: report
