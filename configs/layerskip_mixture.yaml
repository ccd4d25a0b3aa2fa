# The sources of the LayerSkip run, as JSON lines with `text` or `content`. The original copies are
# private, so give each path your own file, folder or glob. Weights are shares of windows.
stackexchange: {path: ./data/stackexchange, weight: 4.4}
b3g: {path: ./data/b3g, weight: 7.2}
arxiv: {path: ./data/arxiv, weight: 2.8}
github_oss_with_stack: {path: ./data/github_oss_with_stack, weight: 23.2}
c4: {path: ./data/c4, weight: 8.4}
edouard_cc_20220927_new: {path: ./data/edouard_cc_20220927_new, weight: 30}
ccnet_new: {path: ./data/ccnet_new, weight: 36}
wikipedia: {path: ./data/wikipedia, weight: 4.3}
openwebmath: {path: ./data/openwebmath, weight: 2.2}
