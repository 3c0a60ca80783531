# Copy to .gitlab-ci.yml in a repository that has zcbed at its top. Unless the runner is
# privileged, the NICs are e1000 and the tests of virtio-net are skipped.
default:
  image: debian:12

variables:
  XDG_CACHE_HOME: $CI_PROJECT_DIR/.cache

shard:
  stage: test
  parallel: 2
  # A cached series stays as it is. Clear the runner's cache to follow Debian.
  cache:
    key: zcbed-$CI_NODE_INDEX
    paths: [.cache/zcbed]
    when: always
  script:
    - host-tools/install-packages venv build && make for-run
    - .venv/bin/zcbed matrix examples/debian.toml
      --shard "$CI_NODE_INDEX/$CI_NODE_TOTAL" --out "shards/$CI_NODE_INDEX"
  artifacts:
    when: always
    paths: [shards]

report:
  stage: .post
  when: always
  script:
    - host-tools/install-packages venv build && make venv
    - .venv/bin/zcbed report shards/* --out report
  artifacts:
    when: always
    paths: [report]
    reports:
      junit: report/junit.xml
