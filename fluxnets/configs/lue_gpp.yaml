# GPP from the variables of light-use-efficiency models, by AutoML, from a daily store. See docs/gpp.md.
# A combination whose inputs no site has is skipped.
targets: [GPP]
model: {name: flaml, time_budget: 120}
split: {method: years, folds: 4}
sweep:
  features:
    - [PAR, TA, EVI_smooth, LSWI_smooth, pft, season]
    - [PAR, TA, EVI_smooth, EF, pft, season]
    - [PAR, TA, EVI_smooth, SWC, pft, season]
    - [PAR, TA, EVI_smooth, VPD, pft, season]
    - [PAR, TA, EVI_smooth, P, pft, season]
    - [PAR, TA, EVI_smooth, RH, pft, season]
    - [PAR, TA, NDVI_smooth, LSWI_smooth, pft, season]
    - [PAR, TA, NDVI_smooth, EF, pft, season]
    - [PAR, TA, NDVI_smooth, SWC, pft, season]
    - [PAR, TA, NDVI_smooth, VPD, pft, season]
    - [PAR, TA, NDVI_smooth, P, pft, season]
    - [PAR, TA, NDVI_smooth, RH, pft, season]
    - [PAR, TA, LAI_smooth, LSWI_smooth, pft, season]
    - [PAR, TA, LAI_smooth, EF, pft, season]
    - [PAR, TA, LAI_smooth, SWC, pft, season]
    - [PAR, TA, LAI_smooth, VPD, pft, season]
    - [PAR, TA, LAI_smooth, P, pft, season]
    - [PAR, TA, LAI_smooth, RH, pft, season]
